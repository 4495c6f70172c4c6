"""The types of `Llama`'s arguments, and what an editor shows for the options of a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from llamahybrid._engine.runner import Floats, Tokens
from llamahybrid._formats.files import StrPath
from llamahybrid._llama_cpp.llama_grammar import LlamaGrammar
from llamahybrid._settings.draft_config import DraftConfig

Json = Mapping[str, Any]
Tool = Json | Callable[..., Any]
Draft = DraftConfig | StrPath | Callable[..., Any] | None
LogitsProcessors = Sequence[Callable[[Tokens, Floats], Floats]]
PromptProgress = Callable[[int, int], object]
StoppingCriteria = Callable[[Tokens, Floats], bool]


class RetiredOptions(TypedDict, total=False):
    """Once arguments of llama-cpp-python; frameworks still pass them."""

    n_parts: object
    f16_kv: object
    device: object
    low_vram: object
    mul_mat_q: object
    n_gqa: object
    rms_norm_eps: object


class ReplyOptions(TypedDict, total=False):
    max_tokens: int | None
    """The most tokens in the reply. None runs to the end of the context."""
    temperature: float
    """How freely tokens are drawn. 0 always takes the likeliest."""
    top_p: float
    """Draw only among the likeliest tokens that have this probability together."""
    top_k: int
    """Draw only among so many of the likeliest tokens. 0 means all."""
    min_p: float
    """Leave out tokens with less than this share of the likeliest token's probability."""
    typical_p: float
    """The probability that locally typical sampling keeps. 1 turns it off."""
    stop: str | Sequence[str] | None
    """A text, or several, before which the reply ends."""
    seed: int | None
    """With the same seed, the same call gives the same reply."""
    frequency_penalty: float
    """Is subtracted from a token's logit for each of its recent uses."""
    presence_penalty: float
    """Is subtracted once from the logit of a token that was recently used."""
    repeat_penalty: float
    """Above 1, it makes recently used tokens less likely."""
    tfs_z: float
    """Ignored, as llama.cpp no longer has tail-free sampling."""
    mirostat_mode: int
    """1 or 2 samples with that version of Mirostat. 0 turns it off."""
    mirostat_tau: float
    """The entropy that Mirostat aims at."""
    mirostat_eta: float
    """Mirostat's learning rate."""
    model: str | None
    """The name that the reply gives for the model. By default it is the path."""
    logits_processor: LogitsProcessors | None
    """Functions of the tokens so far and the logits, which return the logits to draw from."""
    grammar: LlamaGrammar | None
    """A `LlamaGrammar` that the reply must follow."""
    logit_bias: Mapping[int, float] | None
    """What is added to the logits of these tokens."""
    stream_options: Json | None
    """With `{"include_usage": True}`, a stream ends with a chunk of usage and timings."""
    draft: Draft
    """The drafter for this call, a `DraftConfig`, or None for no speculative decoding."""
    prompt_progress: PromptProgress | None
    """Is called with the prompt's tokens that have been read or reused, and their total."""


class CompletionOptions(ReplyOptions, total=False):
    suffix: str | None
    """The text after the reply, for a model that can fill in the middle."""
    logprobs: int | None
    """Give each token's log probability, and those of so many of the likeliest tokens."""
    echo: bool
    """Put the prompt before the reply, with its log probabilities if those are asked for."""
    stopping_criteria: StoppingCriteria | None
    """A function of the tokens so far and the logits. The reply ends when it returns True."""


class ChatOptions(ReplyOptions, total=False):
    functions: Sequence[Json] | None
    """OpenAI's older form of `tools`."""
    function_call: str | Json | None
    """OpenAI's older form of `tool_choice`."""
    tools: Sequence[Tool] | None
    """What the model may call: OpenAI's tools, functions or Pydantic models."""
    tool_choice: str | Tool | None
    """One of "auto", "none", "required", or the tool that must be called."""
    response_format: Json | type | None
    """A Pydantic model, or a `json_schema` or `json_object` format, that the reply follows."""
    logprobs: bool | None
    """Give each token's log probability."""
    top_logprobs: int | None
    """With `logprobs`, how many of the likeliest tokens to give with each."""
    chat_template_kwargs: Json | None
    """Variables for the model's template, such as `enable_thinking`."""
    parallel_tool_calls: bool | None
    """Whether a reply may have several calls. By default, as the template supports."""
    continue_final_message: bool
    """Go on from the assistant's last message."""
    max_completion_tokens: int | None
    """Another name for `max_tokens`."""
    reasoning_effort: str | None
    """The level "none" turns thinking off. Any other is passed to the template."""
    thinking_budget_tokens: int | None
    """End the reasoning after so many tokens, so that the answer begins."""

"""The types of `Llama`'s arguments, for type checkers."""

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
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    typical_p: float
    stop: str | Sequence[str] | None
    seed: int | None
    frequency_penalty: float
    presence_penalty: float
    repeat_penalty: float
    tfs_z: float
    mirostat_mode: int
    mirostat_tau: float
    mirostat_eta: float
    model: str | None
    logits_processor: LogitsProcessors | None
    grammar: LlamaGrammar | None
    logit_bias: Mapping[int, float] | None
    stream_options: Json | None
    draft: Draft


class CompletionOptions(ReplyOptions, total=False):
    suffix: str | None
    logprobs: int | None
    echo: bool
    stopping_criteria: StoppingCriteria | None


class ChatOptions(ReplyOptions, total=False):
    functions: Sequence[Json] | None
    function_call: str | Json | None
    tools: Sequence[Tool] | None
    tool_choice: str | Tool | None
    response_format: Json | type | None
    logprobs: bool | None
    top_logprobs: int | None
    chat_template_kwargs: Json | None
    parallel_tool_calls: bool | None
    continue_final_message: bool
    max_completion_tokens: int | None
    reasoning_effort: str | None
    thinking_budget_tokens: int | None

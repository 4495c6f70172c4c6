"""llama-cpp-python's calls for completions and chat: their signatures, and the way to a reply."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from typing_extensions import Unpack

from llamahybrid._compat.handlers import OUR_OPTIONS
from llamahybrid._compat.low_level import LowLevel
from llamahybrid._compat.options import (
    ChatOptions,
    CompletionOptions,
    Draft,
    Json,
    LogitsProcessors,
    StoppingCriteria,
    Tool,
)
from llamahybrid._compat.saved_states import CachedStates
from llamahybrid._llama_cpp.llama_grammar import LlamaGrammar
from llamahybrid._llama_cpp.llama_tokenizer import LlamaTokenizer
from llamahybrid._llama_cpp.llama_types import CreateChatCompletionResponse as ChatReply
from llamahybrid._llama_cpp.llama_types import CreateChatCompletionStreamResponse as ChatChunk
from llamahybrid._llama_cpp.llama_types import CreateCompletionResponse as Text
from llamahybrid._replies import python_types
from llamahybrid._replies.chat import Chat
from llamahybrid._replies.chat_request import ChatRequest, is_plain
from llamahybrid._replies.completion import Completion
from llamahybrid._replies.handler_request import for_handler, tokenize_around_breaks
from llamahybrid._replies.request import LoadedModel, ReplyRequest, stop_strings, wants_usage
from llamahybrid._replies.templates import Template
from llamahybrid._settings.draft_config import AUTO

OWN_TEMPLATE = "chat_template.default"
NEEDING_TEMPLATE = (
    "functions",
    "tools",
    "chat_template_kwargs",
    "continue_final_message",
    "reasoning_effort",
)


class Replies(LowLevel):
    chat_template_kwargs: dict[str, Any]
    _guessed_format: str | None
    _template: Template | None = None

    @overload
    def create_completion(
        self,
        prompt: str | Sequence[int],
        *,
        stream: Literal[False] = False,
        **options: Unpack[CompletionOptions],
    ) -> Text: ...
    @overload
    def create_completion(
        self,
        prompt: str | Sequence[int],
        *,
        stream: Literal[True],
        **options: Unpack[CompletionOptions],
    ) -> Iterator[Text]: ...
    @overload
    def create_completion(
        self, prompt: str | Sequence[int], *, stream: bool, **options: Unpack[CompletionOptions]
    ) -> Text | Iterator[Text]: ...
    def create_completion(
        self,
        prompt: str | Sequence[int],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        logprobs: int | None = None,
        echo: bool = False,
        stop: str | Sequence[str] | None = [],
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        top_k: int = 40,
        stream: bool = False,
        seed: int | None = None,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        stopping_criteria: StoppingCriteria | None = None,
        logits_processor: LogitsProcessors | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
        *,
        stream_options: Json | None = None,
        draft: Draft = AUTO,
    ) -> Any:
        """Continues a text or a list of tokens: OpenAI's completion or, with `stream`, its chunks.

        `max_tokens=None` runs to the end of the context. `draft` chooses the drafter for this call.
        """
        options = arguments_in(locals())
        with self._lock.hold():
            completion = self._completion(options, self._loaded(draft))
            self._handlers.note_totals(completion.reply.header["id"], completion.reply.totals)
            if not stream:
                return completion.whole(echo=echo)
            return self._lock.stream(completion.chunks())

    if TYPE_CHECKING:
        __call__ = create_completion
    else:

        @functools.wraps(create_completion, assigned=["__doc__"])
        def __call__(self, *positional: Any, **named: Any) -> Any:
            # A subclass's create_completion gets every argument by name, and ours only if given.
            (bound := _COMPLETION.bind(self, *positional, **named)).apply_defaults()
            unused = {"self", *OUR_OPTIONS} - named.keys()
            return self.create_completion(
                **{k: v for k, v in bound.arguments.items() if k not in unused}
            )

    @overload
    def create_chat_completion(
        self,
        messages: Sequence[Json],
        *,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> ChatReply: ...
    @overload
    def create_chat_completion(
        self, messages: Sequence[Json], *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> Iterator[ChatChunk]: ...
    @overload
    def create_chat_completion(
        self, messages: Sequence[Json], *, stream: bool, **options: Unpack[ChatOptions]
    ) -> ChatReply | Iterator[ChatChunk]: ...
    def create_chat_completion(
        self,
        messages: Sequence[Json],
        functions: Sequence[Json] | None = None,
        function_call: str | Json | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Tool | None = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: str | Sequence[str] | None = [],
        seed: int | None = None,
        response_format: Json | type | None = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: LogitsProcessors | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
        *,
        stream_options: Json | None = None,
        chat_template_kwargs: Json | None = None,
        parallel_tool_calls: bool | None = None,
        continue_final_message: bool = False,
        max_completion_tokens: int | None = None,
        reasoning_effort: str | None = None,
        thinking_budget_tokens: int | None = None,
        draft: Draft = AUTO,
    ) -> Any:
        """Answers a conversation: OpenAI's chat completion or, with `stream`, its chunks.

        Reasoning comes apart from the answer, as `reasoning_content`. `chat_template_kwargs` are
        variables for the model's template, such as `enable_thinking`. With
        `continue_final_message`, the reply goes on from the assistant's last message.

        A tool may be a function or a Pydantic model, and so may `response_format` be a model.
        `reasoning_effort="none"` turns thinking off, and `thinking_budget_tokens` cuts it short.
        """
        options = self._in_plain_json(arguments_in(locals()))
        needs_template = any(options[name] for name in NEEDING_TEMPLATE) or not is_plain(messages)
        needs_template |= thinking_budget_tokens is not None
        with self._lock.hold():
            if not (template := self._uses_own_template(needs_template) and self._own_template()):
                tidied = for_handler(self._model, self.chat_handler, self.chat_format, options)
                return self._handlers.chat(self, tidied)
            chat = self._chat(template, options, self._loaded(draft))
            return self._lock.stream(chat.chunks()) if stream else chat.whole()

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        """The text's tokens. With `special`, markers such as <|im_end|> become their own tokens."""
        if isinstance(self.tokenizer_, LlamaTokenizer):
            return list(super().tokenize(text, add_bos, special))
        return tokenize_around_breaks(super().tokenize, text, add_bos, special)

    def _completion(self, options: Json, model: LoadedModel) -> Completion:
        request = self._request(options, options["logprobs"])
        return Completion(model, request, options["prompt"], options["suffix"])

    def _in_plain_json(self, options: Json) -> dict[str, Any]:
        limits = {options["max_tokens"], options["max_completion_tokens"]} - {None}
        if len(limits) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ: give one of them")
        variables = self.chat_template_kwargs | dict(options["chat_template_kwargs"] or {})
        return dict(options) | {
            "max_tokens": min(limits, default=None),
            "tools": options["tools"] and [python_types.tool(each) for each in options["tools"]],
            "tool_choice": python_types.tool_choice(options["tool_choice"]),
            "response_format": python_types.response_format(options["response_format"]),
            "chat_template_kwargs": variables,
        }

    def _chat(self, template: Template, options: Json, model: LoadedModel) -> Chat:
        functions = [{"type": "function", "function": each} for each in options["functions"] or ()]
        conversation = ChatRequest(
            template,
            options["messages"],
            tools=functions or options["tools"] or (),
            tool_choice=options["function_call"] or options["tool_choice"] or "auto",
            parallel=options["parallel_tool_calls"],
            response_format=options["response_format"],
            grammar=options["grammar"],
            variables=options["chat_template_kwargs"],
            continue_final_message=options["continue_final_message"],
            reasoning_effort=options["reasoning_effort"],
        )
        logprobs = (options["top_logprobs"] or 0) if options["logprobs"] else None
        return Chat(model, self._request(options, logprobs), conversation)

    def _own_template(self) -> Template | None:
        if not self._template and self.metadata.get("tokenizer.chat_template"):
            self._template = Template(self._model)
        return self._template

    def _uses_own_template(self, needed: object) -> bool:
        if self.chat_handler:
            return False
        # The few templates that llama-cpp-python knows by heart keep its prompts, for plain chat.
        return self.chat_format == OWN_TEMPLATE or bool(
            needed and self.chat_format == self._guessed_format
        )

    def _request(self, options: Json, logprobs: int | None) -> ReplyRequest:
        return ReplyRequest(
            self._sampling(options, self._next_seed(options["seed"])),
            self.model_path if options["model"] is None else options["model"],
            options["max_tokens"],
            stop_strings(options["stop"]),
            logprobs,
            options.get("stopping_criteria"),
            wants_usage(options["stream_options"]),
        )

    def _loaded(self, draft: Draft) -> LoadedModel:
        return LoadedModel(
            self._model,
            self._sequence,
            self.tokenize,
            self.detokenize,
            functools.partial(self._speculate, draft),
            None if self.cache is None else CachedStates(self),
            self.spm_infill,
            self.verbose,
        )


def arguments_in(variables: Json) -> dict[str, Any]:
    """From `locals()`, at the start of a method."""
    return {k: v for k, v in variables.items() if k not in ("self", "kwargs", "__class__")}


_COMPLETION = inspect.signature(Replies.create_completion)

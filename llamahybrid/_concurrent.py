"""The calls beyond llama-cpp-python's: many prompts at once, and awaitable replies."""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import functools
import inspect
import threading
import warnings
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, overload

from typing_extensions import Unpack

from llamahybrid._compat.options import ChatOptions, CompletionOptions, Json
from llamahybrid._compat.replies import Replies
from llamahybrid._engine import parallel
from llamahybrid._engine.cancellation import cancelled
from llamahybrid._llama_cpp.llama_types import CreateChatCompletionResponse as ChatReply
from llamahybrid._llama_cpp.llama_types import CreateChatCompletionStreamResponse as ChatChunk
from llamahybrid._llama_cpp.llama_types import CreateCompletionResponse as Text
from llamahybrid._replies.request import LoadedModel


class Concurrent(Replies):
    def create_completions(
        self, prompts: Iterable[str | Sequence[int]], **options: Unpack[CompletionOptions]
    ) -> list[Text]:
        """`create_completion` for each prompt, in order. They are decoded together, without drafts."""
        calls = _calls(Replies.create_completion, "prompts", prompts, options)
        with self._lock.hold():
            if not self._decodes_together(len(calls)):
                return [self.create_completion(call["prompt"], **options) for call in calls]
            completions = [self._completion(call, self._loaded_for_batch()) for call in calls]
            parallel.decode_together(self._sequence, [each.reply for each in completions])
            replies: list[Any] = [each.whole(echo=calls[0]["echo"]) for each in completions]
            return replies

    def create_chat_completions(
        self, conversations: Iterable[Sequence[Json]], **options: Unpack[ChatOptions]
    ) -> list[ChatReply]:
        """`create_chat_completion` for each conversation, as `create_completions` for prompts."""
        calls = _calls(Replies.create_chat_completion, "conversations", conversations, options)
        with self._lock.hold():
            template = self._uses_own_template(needed=True) and self._own_template()
            if not (self._decodes_together(len(calls), has_template=bool(template)) and template):
                return [self.create_chat_completion(call["messages"], **options) for call in calls]
            model = self._loaded_for_batch()
            chats = [self._chat(template, self._in_plain_json(call), model) for call in calls]
            parallel.decode_together(self._sequence, [each.reply for each in chats])
            replies: list[Any] = [each.whole() for each in chats]
            return replies

    def _decodes_together(self, n_calls: int, *, has_template: bool = True) -> bool:
        if n_calls < 2 or self._given["n_parallel"] == 1:
            return False
        if not has_template:
            cause = "only the model's own chat template can share a batch"
        elif parallel.n_slots(self._sequence) == 1 or self.context_params.embeddings:
            cause = "each would take memory of its own; load the model with n_parallel=8, say"
        else:
            return True
        warnings.warn(f"the prompts run one by one, as {cause}", RuntimeWarning, stacklevel=3)
        return False

    def _loaded_for_batch(self) -> LoadedModel:
        return dataclasses.replace(self._loaded(draft=None), cache=None, verbose=False)

    @overload
    async def acreate_completion(
        self,
        prompt: str | Sequence[int],
        *,
        stream: Literal[False] = False,
        **options: Unpack[CompletionOptions],
    ) -> Text: ...
    @overload
    async def acreate_completion(
        self,
        prompt: str | Sequence[int],
        *,
        stream: Literal[True],
        **options: Unpack[CompletionOptions],
    ) -> AsyncGenerator[Text, None]: ...
    async def acreate_completion(
        self,
        prompt: str | Sequence[int],
        *,
        stream: bool = False,
        **options: Unpack[CompletionOptions],
    ) -> Any:
        """`create_completion`, to be awaited. Cancelling it, or leaving its stream, stops the model."""
        call = functools.partial(self.create_completion, prompt, stream=stream, **options)
        return await _CallThread().reply(call, stream=stream)

    @overload
    async def acreate_chat_completion(
        self,
        messages: Sequence[Json],
        *,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> ChatReply: ...
    @overload
    async def acreate_chat_completion(
        self, messages: Sequence[Json], *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[ChatChunk, None]: ...
    async def acreate_chat_completion(
        self, messages: Sequence[Json], *, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> Any:
        """`create_chat_completion`, to be awaited, and stopped as `acreate_completion` is."""
        call = functools.partial(self.create_chat_completion, messages, stream=stream, **options)
        return await _CallThread().reply(call, stream=stream)


def _calls(
    single: Callable[..., Any], name: str, items: Iterable[Any], options: Json
) -> list[Json]:
    """All the arguments that `single` would have for each item."""
    if isinstance(items, str | bytes):
        raise TypeError(f"{name} must be a list, not one text")
    if options.get("stream"):
        raise ValueError("a batch has no stream: it gives the whole replies")
    (bound := inspect.signature(single).bind(None, None, **options)).apply_defaults()
    _, first, *_ = bound.arguments
    return [bound.arguments | {first: item} for item in items]


class _CallThread:
    """Each call has its own, as the model's lock tells a stream's reader from others by thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "llamahybrid")
        self._cancelled, self._context = threading.Event(), contextvars.copy_context()
        self._context.run(cancelled.set, self._cancelled)

    async def reply(self, call: Callable[[], Any], *, stream: bool) -> Any:
        result = await self._run(call)
        if stream:
            return self._chunks(result)
        self._thread.shutdown(wait=False)
        return result

    async def _chunks(self, chunks: Iterator[Any]) -> AsyncGenerator[Any, None]:
        """The model runs only while a chunk is awaited."""
        try:
            while (chunk := await self._run(next, chunks, None)) is not None:
                yield chunk
        finally:
            del chunks  # which frees the model for others
            self._thread.shutdown(wait=False)

    async def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return await asyncio.wrap_future(
                self._thread.submit(self._context.run, function, *arguments)
            )
        except asyncio.CancelledError:
            self._cancelled.set()
            raise

"""For the calls beyond llama-cpp-python's: many prompts at once, and awaitable replies."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import threading
import warnings
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llamahybrid._compat.options import Json
from llamahybrid._engine.cancellation import awaiting_task, cancelled


def calls_in_batch(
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


def warn_of_loop(cause: str, stacklevel: int = 3) -> None:
    warnings.warn(f"the prompts run one by one, as {cause}", RuntimeWarning, stacklevel=stacklevel)


class CallThread:
    """An awaited call has its own, since a chat handler or a subclass blocks until its reply is there."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "llamahybrid")
        self._cancelled, self._context = threading.Event(), contextvars.copy_context()
        self._context.run(cancelled.set, self._cancelled)
        self._context.run(awaiting_task.set, asyncio.current_task())

    async def reply(self, call: Callable[[], Any], *, stream: bool) -> Any:
        result = await self._run(call)
        if stream:
            return self._chunks(result)
        self._thread.shutdown(wait=False)
        return result

    async def _chunks(self, chunks: Iterator[Any]) -> AsyncGenerator[Any, None]:
        try:
            while (chunk := await self._run(next, chunks, None)) is not None:
                yield chunk
        finally:
            del chunks  # which ends its request
            self._thread.shutdown(wait=False)

    async def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return await asyncio.wrap_future(
                self._thread.submit(self._context.run, function, *arguments)
            )
        except asyncio.CancelledError:
            self._cancelled.set()
            raise

"""`create_chat_completion` through a `chat_format` or `chat_handler` of llama-cpp-python's kind."""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from llamahybrid._llama_cpp import llama_chat_format, llama_grammar
from llamahybrid._llama_cpp.llama import Llama as Stock
from llamahybrid._replies import schemas
from llamahybrid._replies.request import wants_usage

FOR_OWN_TEMPLATE = ("continue_final_message", "thinking_budget_tokens")
OUR_OPTIONS = {
    *FOR_OWN_TEMPLATE,
    "stream_options",
    "chat_template_kwargs",
    "parallel_tool_calls",
    "max_completion_tokens",
    "reasoning_effort",
    "draft",
    "prompt_progress",
}
MAX_OPEN_STREAMS = 1024

llama_grammar.json_schema_to_gbnf = schemas.to_grammar


@dataclass(frozen=True)
class _Preparation:
    """A handler's own reading of the prompt, as for images. The reply would count it as cached."""

    n_reused: int
    seconds: float

    def counted_in(self, totals: Mapping[str, Any]) -> dict[str, Any]:
        usage, timings = totals["usage"], totals["timings"]
        n_reused = min(self.n_reused, timings["cache_n"])
        n_read, ms = usage["prompt_tokens"] - n_reused, timings["prompt_ms"] + 1000 * self.seconds
        prompt = {"prompt_n": n_read, "prompt_ms": ms, "prompt_per_second": 1000 * n_read / ms}
        return {
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": n_reused}},
            "timings": timings | {"cache_n": n_reused, **prompt},
        }


class _Counted(BaseException):
    """Leaves a handler once it has made its prompt. Not an Exception, which it might catch."""


@dataclass
class HandlerCall:
    draft: Any
    progress: Any
    only_counts: bool
    started: float | None  # None once its first completion has begun
    least_length: float = math.inf  # to which it has taken the model's tokens back


class Handlers:
    """Carries past a handler what it does not pass on: the call's drafter and callback, and a reply's totals."""

    def __init__(self) -> None:
        self._calls: dict[int, HandlerCall] = {}  # by thread
        self._totals: dict[str, tuple[Mapping[str, Any], _Preparation | None]] = {}

    @property
    def call(self) -> HandlerCall | None:
        """That this thread is in."""
        return self._calls.get(threading.get_ident())

    def note_length(self, n_tokens: int) -> None:
        """The model's tokens are about to go on from here."""
        if call := self.call:
            call.least_length = min(call.least_length, n_tokens)

    def note_totals(self, reply_id: Any, totals: Mapping[str, Any]) -> None:
        """Before the reply runs; it fills `totals` in when it ends."""
        if not (call := self.call):
            return
        preparation = None
        if call.started is not None and call.least_length < math.inf:
            preparation = _Preparation(int(call.least_length), time.perf_counter() - call.started)
        call.started, self._totals[reply_id] = None, (totals, preparation)
        if len(self._totals) > MAX_OPEN_STREAMS:
            del self._totals[next(iter(self._totals))]

    def with_progress(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """A completion's options, with the callback of the chat that it serves."""
        call = self.call
        return {**options, "prompt_progress": call.progress} if call and call.progress else options

    def stop_if_counting(self, prompt: Callable[[], Sized]) -> None:
        if (call := self.call) and call.only_counts:
            raise _Counted(len(prompt()))

    def count(self, llm: Stock, options: Mapping[str, Any]) -> int:
        """The tokens of the first prompt that the handler makes."""
        try:
            self.chat(llm, options, only_counts=True)
        except _Counted as counted:
            return int(counted.args[0])
        raise ValueError("this chat handler answers without a prompt, so there is none to count")

    def chat(self, llm: Stock, options: Mapping[str, Any], *, only_counts: bool = False) -> Any:
        handler = (
            llm.chat_handler
            or llm._chat_handlers.get(llm.chat_format)
            or llama_chat_format.get_chat_completion_handler(llm.chat_format)
        )
        arguments = {name: value for name, value in options.items() if name not in OUR_OPTIONS}
        for name in FOR_OWN_TEMPLATE:
            if options[name] is not None and options[name] is not False:
                raise ValueError(f"{name} needs the model's own chat template")
        variables = dict(options["chat_template_kwargs"])
        if effort := options["reasoning_effort"]:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if asked := schemas.simplified(options["response_format"]):
            if asked.pop("strict") is not False:  # handlers would fall back to any JSON
                schemas.check(json.dumps(asked["schema"]), "response_format's schema")
            if options["response_format"]["type"] == "json_schema":
                arguments["response_format"] = asked
        outer, thread = self.call, threading.get_ident()
        self._calls[thread] = HandlerCall(
            options["draft"], options["prompt_progress"], only_counts, time.perf_counter()
        )
        try:
            with schemas.strict_tools_checked(options):
                result = handler(llama=llm, **arguments, **variables)
        finally:
            del self._calls[thread]
            if outer:
                self._calls[thread] = outer
        if not options["stream"]:
            return self._with_totals(result) if isinstance(result, dict) else result
        return self._with_usage(result) if wants_usage(options["stream_options"]) else result

    def _noted(self, reply: Mapping[str, Any]) -> tuple[Mapping[str, Any], _Preparation | None]:
        return self._totals.get(str(reply.get("id")).removeprefix("chat"), ({}, None))

    def _with_totals(self, reply: Mapping[str, Any]) -> dict[str, Any]:
        totals, preparation = self._noted(reply)
        whole = {**totals, **reply}
        return whole | preparation.counted_in(whole) if totals and preparation else whole

    def _with_usage(self, chunks: Iterable[Any]) -> Generator[Any, None, None]:
        chunk = None
        for chunk in chunks:
            yield chunk
        if chunk and (totals := self._noted(chunk)[0]):
            yield self._with_totals({**chunk, "choices": [], **totals})

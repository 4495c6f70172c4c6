"""`create_chat_completion` through a `chat_format` or `chat_handler` of llama-cpp-python's kind."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterable, Mapping
from typing import Any

from llamahybrid._llama_cpp import llama_chat_format, llama_grammar
from llamahybrid._llama_cpp.llama import Llama as Stock
from llamahybrid._replies import schemas
from llamahybrid._replies.request import wants_usage
from llamahybrid._settings.draft_config import AUTO

FOR_OWN_TEMPLATE = ("continue_final_message", "thinking_budget_tokens")
OUR_OPTIONS = {
    *FOR_OWN_TEMPLATE,
    "stream_options",
    "chat_template_kwargs",
    "parallel_tool_calls",
    "max_completion_tokens",
    "reasoning_effort",
    "draft",
}
MAX_OPEN_STREAMS = 64

llama_grammar.json_schema_to_gbnf = schemas.to_grammar


class Handlers:
    """Carries past a handler what it does not pass on: the call's drafter, and a reply's totals."""

    def __init__(self) -> None:
        self.draft: Any = AUTO
        self._totals: dict[str, Mapping[str, Any]] = {}

    def note_totals(self, reply_id: Any, totals: Mapping[str, Any]) -> None:
        self._totals[reply_id] = totals
        if len(self._totals) > MAX_OPEN_STREAMS:
            del self._totals[next(iter(self._totals))]

    def chat(self, llm: Stock, options: Mapping[str, Any]) -> Any:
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
        self.draft = options["draft"]
        try:
            result = handler(llama=llm, **arguments, **variables)
        finally:
            self.draft = AUTO
        if not options["stream"]:
            return {**self._totals_of(result), **result} if isinstance(result, dict) else result
        return self._with_usage(result) if wants_usage(options["stream_options"]) else result

    def _totals_of(self, reply: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._totals.get(str(reply.get("id")).removeprefix("chat"), {})

    def _with_usage(self, chunks: Iterable[Any]) -> Generator[Any, None, None]:
        chunk = None
        for chunk in chunks:
            yield chunk
        if chunk and (totals := self._totals_of(chunk)):
            yield {**chunk, "choices": [], **totals}

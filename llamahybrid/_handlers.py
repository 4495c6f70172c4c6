"""`create_chat_completion` through a `chat_format` or `chat_handler` of llama-cpp-python's kind."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping
from typing import Any

from llamahybrid._chat_request import schema_of
from llamahybrid._completion import wants_usage
from llamahybrid._llama_cpp import llama_chat_format

OUR_OPTIONS = {
    "stream_options": None,
    "chat_template_kwargs": None,
    "parallel_tool_calls": None,
    "draft": "auto",
}


def chat(llm: Any, options: Mapping[str, Any]) -> Any:
    handler = (
        llm.chat_handler
        or llm._chat_handlers.get(llm.chat_format)
        or llama_chat_format.get_chat_completion_handler(llm.chat_format)
    )
    arguments = {name: value for name, value in options.items() if name not in OUR_OPTIONS}
    if (options["response_format"] or {}).get(
        "type"
    ) == "json_schema":  # handlers know one spelling
        schema = schema_of(options["response_format"])
        arguments["response_format"] = {"type": "json_object", "schema": schema}
    llm._handlers_draft = options["draft"]  # handlers do not pass it on
    try:
        result = handler(llama=llm, **arguments, **options["chat_template_kwargs"])
    finally:
        llm._handlers_draft = "auto"
    return (
        _with_usage(result, llm._usages) if options["stream"] and wants_usage(options) else result
    )


def _with_usage(chunks: Iterable[Any], usages: Any) -> Generator[Any, None, None]:
    chunk = None
    for chunk in chunks:
        yield chunk
    if chunk and (usage := usages.get(chunk["id"].removeprefix("chat"))):
        yield chunk | {"choices": [], "usage": usage}

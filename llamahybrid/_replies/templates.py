"""A model's chat template, rendered and parsed by llama.cpp."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from llamahybrid._native import bridge, ffi, text, with_native_errors
from llamahybrid._native.model import Model
from llamahybrid._replies.text import Piece

Json = dict[str, Any]

# llama.cpp learns a model's way of calling tools from how its template writes past calls. This goes
# in front of a template that writes none, and gives it one: a marker, then a JSON list.
TOOL_PRELUDE = """
{%- set lh = namespace(messages=[], calls=[]) %}
{%- for message in messages %}
    {%- if message.tool_calls %}
        {%- set lh.calls = [] %}
        {%- for call in message.tool_calls %}
            {%- set called = {"name": call.function.name, "arguments": call.function.arguments} %}
            {%- set lh.calls = lh.calls + [called] %}
        {%- endfor %}
        {%- set content = (message.content or "") + "<tool_call>" + lh.calls | tojson %}
        {%- set lh.messages = lh.messages + [{"role": "assistant", "content": content}] %}
    {%- elif message.role == "tool" %}
        {%- set content = "The tool returned: " + message.content %}
        {%- set lh.messages = lh.messages + [{"role": "user", "content": content}] %}
    {%- elif tools and loop.first and (message.role == "system" or UNLISTED) %}
        {%- set content = message.content + '\\n\\nTo use a tool, reply with <tool_call>' %}
        {%- set content = content + '[{"name": ..., "arguments": {...}}].' %}
        {%- set content = content + (" The tools are: " + tools | tojson if UNLISTED else "") %}
        {%- set lh.messages = [{"role": message.role, "content": content}] %}
    {%- else %}
        {%- set lh.messages = lh.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = lh.messages -%}
"""
MARKER = "<tool_call>"
# A model may have been trained on one of these.
MARKER_TOKENS = (MARKER, "<|tool_call|>", "[TOOL_CALLS]")


def with_tool_calls(source: str) -> str:
    return TOOL_PRELUDE.replace("UNLISTED", json.dumps("tools" not in source)) + source


def _answer(pointer: Any, failure: str) -> Any:
    if not pointer:
        raise ValueError(failure)
    return json.loads(text(pointer))


def _plain(value: Any) -> Any:
    """Replies from the openai client are commonly put back into the history as they are."""
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a chat request cannot hold a {type(value).__name__}")


class Template:
    def __init__(self, model: Model, source: str, *, replaces_own: bool = False) -> None:
        self.model, self._source = model, source
        self.marker_tokens: set[int] = set()
        with with_native_errors(ValueError):
            if not (
                handle := bridge.lh_new_templates(
                    model.pointer, source.encode() if replaces_own else b""
                )
            ):
                raise ValueError("cannot read the model's chat template; give a chat_format")
            self.handle = ffi.gc(handle, bridge.lh_free_templates)
            self.abilities: Json = _answer(
                bridge.lh_template_abilities(handle), "cannot try the template"
            )

    @functools.cached_property
    def _with_prelude(self) -> Template:
        template = Template(self.model, with_tool_calls(self._source), replaces_own=True)
        spellings = (self.model.tokenize(each.encode(), False, True) for each in MARKER_TOKENS)
        template.marker_tokens = {tokens[0] for tokens in spellings if len(tokens) == 1}
        return template

    def for_tools(self) -> Template:
        return self if self.abilities["supports_tool_calls"] else self._with_prelude


class ChatSession:
    """The prompt for one reply, and the parser of that reply."""

    def __init__(self, template: Template, request: Json) -> None:
        encoded = json.dumps(request, default=_plain, ensure_ascii=False).encode()
        with with_native_errors(ValueError):
            if not (handle := bridge.lh_new_chat(template.handle, template.model.pointer, encoded)):
                raise ValueError("cannot apply the chat template")
        self.handle = ffi.gc(handle, bridge.lh_free_chat)
        self._marker_tokens = template.marker_tokens

    def describe(self, prompt: Sequence[int] = ()) -> Json:
        with with_native_errors(ValueError):
            answer = bridge.lh_describe_chat(self.handle, list(prompt), len(prompt))
            return dict(_answer(answer, "cannot apply the chat template"))

    def is_in_answer(self, said: Sequence[Piece], ending: str) -> bool:
        data = "".join(map(self._spelled, said)).encode()
        position = len(data) - len(ending.encode())
        return bool(bridge.lh_is_in_answer(self.handle, data, len(data), position))

    def _spelled(self, piece: Piece) -> str:
        return MARKER if piece.token in self._marker_tokens else piece.text

    def add(self, piece: Piece) -> None:
        data = self._spelled(piece).encode()
        bridge.lh_add_to_chat(self.handle, data, len(data), piece.token)

    def changes(self, *, complete: bool) -> list[Json]:
        with with_native_errors(ValueError):
            return list(
                _answer(bridge.lh_parse_chat(self.handle, complete), "cannot parse the reply")
            )

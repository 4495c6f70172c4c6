"""A model's chat template, rendered and parsed by llama.cpp."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llamahybrid._native import bridge, ffi, text, with_native_errors
from llamahybrid._native.model import Model
from llamahybrid._replies.text import Piece

Json = dict[str, Any]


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
    """The model's own. One that cannot write tool calls is taught to: see csrc/chat/tool_prelude.hpp."""

    def __init__(self, model: Model) -> None:
        self.model = model
        with with_native_errors(ValueError):
            if not (handle := bridge.lh_new_templates(model.pointer)):
                raise ValueError("cannot read the model's chat template; give a chat_format")
            self.handle = ffi.gc(handle, bridge.lh_free_templates)
            self.abilities: Json = _answer(
                bridge.lh_template_abilities(handle), "cannot try the template"
            )


class ChatSession:
    """The prompt for one reply, and the parser of that reply."""

    def __init__(self, template: Template, request: Json) -> None:
        encoded = json.dumps(request, default=_plain, ensure_ascii=False).encode()
        with with_native_errors(ValueError):
            if not (handle := bridge.lh_new_chat(template.handle, template.model.pointer, encoded)):
                raise ValueError("cannot apply the chat template")
            self.handle = ffi.gc(handle, bridge.lh_free_chat)
            self.facts: Json = _answer(
                bridge.lh_describe_chat(handle), "cannot apply the chat template"
            )

    def is_in_answer(self, said: Sequence[Piece], ending: str) -> bool:
        data = "".join(map(self._spelled, said)).encode()
        position = len(data) - len(ending.encode())
        return bool(bridge.lh_is_in_answer(self.handle, data, len(data), position))

    def _spelled(self, piece: Piece) -> str:
        return self.facts["marker"] if piece.token in self.facts["marker_tokens"] else piece.text

    def add(self, piece: Piece) -> None:
        data = self._spelled(piece).encode()
        bridge.lh_add_to_chat(self.handle, data, len(data), piece.token)

    def changes(self, *, complete: bool) -> list[Json]:
        with with_native_errors(ValueError):
            return list(
                _answer(bridge.lh_parse_chat(self.handle, complete), "cannot parse the reply")
            )

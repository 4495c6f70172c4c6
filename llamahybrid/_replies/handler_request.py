"""What a chat request becomes for a handler or a tokenizer of llama-cpp-python's kind."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from llamahybrid._native import bridge, text, with_native_errors
from llamahybrid._native.model import Model
from llamahybrid._replies import schemas
from llamahybrid._replies.chat_request import check_grammar, names_tool

SHOWN = ("messages", "tools", "functions", "chat_template_kwargs")
OBJECT_KEY = "llamahybrid-object"
MARKER_BREAK = "\ufdd0\ufdef".encode()  # of csrc/chat/marker_break.hpp


def for_handler(
    model: Model, handler: Any, chat_format: str | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """`handler` is None for a `chat_format`. Options that need no change stay the same objects."""
    choice = options["function_call"] or options["tool_choice"]
    named = names_tool(choice or "auto")
    response_format = schemas.simplified(options["response_format"])
    check_grammar(options["grammar"], response_format, calls_tools=named)
    # A handler of the user's own may know other roles.
    checks_roles = handler is None or type(handler).__module__.startswith("llamahybrid.")
    changed = _tidied(model, {name: options[name] for name in SHOWN}, checks_roles=checks_roles)
    # Where this format may call a tool, it applies stop strings to nothing but the call.
    may_call = choice == "auto" and bool(options["tools"] or options["functions"])
    if named or (may_call and handler is None and chat_format == "chatml-function-calling"):
        changed["stop"] = []
    return dict(options) | changed


def _tidied(model: Model, shown: dict[str, Any], *, checks_roles: bool) -> dict[str, Any]:
    objects: list[Any] = []  # such as images, which JSON cannot carry

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if hasattr(value, "model_dump"):
            return value.model_dump(exclude_none=True)
        objects.append(value)
        return {OBJECT_KEY: len(objects) - 1}

    def restored(value: dict[str, Any]) -> Any:
        return objects[value[OBJECT_KEY]] if objects and OBJECT_KEY in value else value

    if isinstance(shown["messages"], str | Mapping):
        raise ValueError("messages must be a list")
    given = json.dumps(shown | {"messages": list(shown["messages"])}, default=plain)
    with with_native_errors(ValueError):
        if not (answer := bridge.lh_tidy_for_handler(model.pointer, given.encode(), checks_roles)):
            raise ValueError("cannot read the chat request")
    before, after = json.loads(given), json.loads(tidied := text(answer))
    whole = json.loads(tidied, object_hook=restored)
    return {name: whole[name] for name in shown if after[name] != before[name]}


def as_text(model: Model, content: str) -> str:
    """With breaks in its markers, so that none becomes a special token."""
    shown = dict.fromkeys(SHOWN) | {"messages": [{"role": "user", "content": content}]}
    changed = _tidied(model, shown | {"chat_template_kwargs": {}}, checks_roles=False)
    return str(changed["messages"][0]["content"]) if changed else content


def tokenize_around_breaks(
    tokenize: Callable[[bytes, bool, bool], list[int]], data: bytes, add_bos: bool, special: bool
) -> list[int]:
    """For a user's tokenizer, which does not know the breaks that keep a marker as text."""
    first, *others = data.split(MARKER_BREAK)
    tokens = list(tokenize(first, add_bos, special))
    n_added = len(tokenize(b"", False, special)) if others else 0  # some add a BOS to every text
    return tokens + [token for each in others for token in tokenize(each, False, special)[n_added:]]

"""JSON schemas, turned into grammars by the converter that the server uses."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from llamahybrid._native import bridge, text, with_native_errors

OR_A_HINT = ', or give "strict": false'  # as csrc/grammar/schema.cpp ends its advice

_is_checked = ContextVar("is_checked", default=False)


def simplified(response_format: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """In llama-cpp-python's one spelling; None for free text."""
    kind = (response_format or {}).get("type", "text")
    if response_format is None or kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise ValueError(
            f"response_format's type is {kind!r}, not text, json_object or json_schema"
        )
    inner = response_format.get("json_schema") or response_format
    schema = inner.get("schema") or {"type": "object"}
    return {"type": "json_object", "schema": schema, "strict": inner.get("strict")}


def is_shown(response_format: Mapping[str, Any] | None) -> bool:
    """To the model. llama-cpp-python's own form keeps its prompt."""
    return (response_format or {}).get("type") == "json_schema"


def for_template(response_format: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """As csrc/chat takes it."""
    if not (simple := simplified(response_format)) or not response_format:
        return None
    inner = response_format.get("json_schema") or response_format
    if is_shown(response_format) and inner.get("schema"):
        return simple | {"type": "json_schema", "description": inner.get("description")}
    return simple


def check(schema: str, name: str) -> None:
    with with_native_errors(ValueError):
        if not bridge.lh_check_schema(schema.encode(), name.encode()):
            raise ValueError("cannot constrain the reply")


def check_bare(schema: str, name: str) -> None:
    """For a caller that has no place to say `strict`."""
    try:
        check(schema, name)
    except ValueError as error:
        raise ValueError(str(error).removesuffix(OR_A_HINT)) from None


@contextlib.contextmanager
def strict_tools_checked(options: Mapping[str, Any]) -> Iterator[None]:
    """Around a chat handler, which would answer a refused schema with any JSON at all."""
    choice = options["function_call"] or options["tool_choice"]
    named = choice.get("function", choice).get("name") if isinstance(choice, Mapping) else None
    tools = [tool.get("function", {}) for tool in options["tools"] or ()]
    for function in [*tools, *(options["functions"] or ())]:
        name, strict = function.get("name"), function.get("strict")
        if function.get("parameters") and (name == named if strict is None else strict):
            check(json.dumps(function["parameters"]), f"the schema of the tool {name}")
    token = _is_checked.set(True)
    try:
        yield
    finally:
        _is_checked.reset(token)


def to_grammar(schema: str, prop_order: Sequence[str] | None = None) -> str:
    """Takes the place of llama-cpp-python's `json_schema_to_gbnf`."""
    ranks = {name: rank for rank, name in enumerate(prop_order or ())}

    def in_order(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return dict(sorted(pairs, key=lambda pair: ranks.get(pair[0], len(ranks))))

    schema = json.dumps(json.loads(schema, object_pairs_hook=in_order))
    if not _is_checked.get():
        check_bare(schema, "the schema")
    with with_native_errors(ValueError):
        if not (grammar := bridge.lh_schema_grammar(schema.encode())):
            raise ValueError("cannot read the schema")
    return str(json.loads(text(grammar)))

"""Pydantic models and plain functions, in the JSON that a request would hold."""

from __future__ import annotations

import inspect
import json
from typing import Any

from llamahybrid._replies import schemas


def _schema(described: Any) -> dict[str, Any]:
    import pydantic  # slow to import

    from llamahybrid._replies.pydantic_schemas import ValidatedSchemas

    try:
        return pydantic.TypeAdapter(described).json_schema(schema_generator=ValidatedSchemas)
    except (pydantic.PydanticUserError, NameError) as error:
        cause = str(error).splitlines()[0]
        raise TypeError(f"Pydantic has no schema for {described!r}: {cause}") from error


def _enforceable_schema(described: Any) -> dict[str, Any]:
    schema = _schema(described)
    schemas.check_bare(json.dumps(schema), f"the schema of {described.__name__}")
    return schema


def response_format(given: Any) -> Any:
    if not isinstance(given, type):
        return given
    schema = _enforceable_schema(given)
    return {"type": "json_schema", "json_schema": {"name": given.__name__, "schema": schema}}


def tool(given: Any) -> Any:
    """A function's parameters, or a model's fields, are the tool's."""
    if not callable(given):
        return given
    name, schema = getattr(given, "__name__", ""), _schema(given)
    if not name.isidentifier():
        raise TypeError(f"a tool needs a name, and {given!r} has none: define it with def")
    if schema.get("type") == "array":
        raise TypeError(f"the tool {name} must take all its arguments by name")
    about = schema.pop("description", "") or inspect.cleandoc(given.__doc__ or "")
    return {
        "type": "function",
        "function": {"name": name, "description": about, "parameters": schema},
    }


def tool_choice(given: Any) -> Any:
    if not callable(given):
        return given
    _enforceable_schema(given)
    return {"type": "function", "function": {"name": given.__name__}}

"""What a chat request asks of the template, and what constrains the reply."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from llamahybrid._engine.images import Pixels
from llamahybrid._replies import schemas
from llamahybrid._replies.templates import ChatSession, Template


def _field(message: Any, name: str) -> Any:
    return message.get(name) if isinstance(message, Mapping) else getattr(message, name, None)


def _has_calls(message: Any) -> bool:
    return bool(_field(message, "tool_calls") or _field(message, "function_call"))


def is_plain(messages: Sequence[Any]) -> bool:
    """Whether llama-cpp-python's own formats would show all of it."""
    roles = [_field(message, "role") for message in messages]
    turns = roles[1:] if roles[:1] == ["system"] else roles
    return all(role in ("user", "assistant") for role in turns) and all(
        isinstance(each, Mapping) and isinstance(each.get("content"), str) and not _has_calls(each)
        for each in messages
    )


def names_tool(tool_choice: Any) -> bool:
    return not isinstance(tool_choice, str) and _field(tool_choice, "type") != "allowed_tools"


def check_grammar(grammar: Any, response_format: Any, *, calls_tools: bool) -> None:
    if grammar and response_format:
        raise ValueError("grammar and response_format both constrain the reply: give one of them")
    if grammar and calls_tools:
        raise ValueError(
            'with a grammar no tool can be called: leave it out, or give tool_choice="none"'
        )


class ChatRequest:
    def __init__(
        self,
        template: Template,
        messages: Sequence[Any],
        *,
        tools: Sequence[Any] = (),
        tool_choice: Any = "auto",
        parallel: bool | None = None,
        response_format: Mapping[str, Any] | None = None,
        grammar: Any = None,
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
        images: Sequence[Pixels] = (),
    ) -> None:
        """The messages have markers in the place of the `images`."""
        self.template, self.images = template, images
        if parallel is None:
            parallel = self.template.abilities["supports_parallel_tool_calls"]
        response_format = schemas.for_template(response_format)
        self.names_tool = names_tool(tool_choice)
        check_grammar(grammar, response_format, calls_tools=bool(tools) and tool_choice != "none")
        # A caller's grammar holds from the first token, so there is no reasoning or call to find.
        self.grammar = grammar
        self.for_template = {
            "messages": messages,
            "tools": list(tools),
            "tool_choice": tool_choice,
            "parallel_tool_calls": bool(parallel),
            "response_format": response_format,
            "continue_final_message": bool(continue_final_message),
            "template_kwargs": ({"enable_thinking": False} if self.grammar else {})
            | dict(variables or {}),
            "reasoning_effort": reasoning_effort,
        }


def prompt_for(template: Template, messages: list[dict[str, str]]) -> str:
    """Of a plain conversation."""
    return str(ChatSession(template, ChatRequest(template, messages).for_template).facts["prompt"])

"""From the arguments of `create_chat_completion` to a chat: by the model's own template, or by a handler."""

from __future__ import annotations

from typing import Any

from llamahybrid._compat.options import Json
from llamahybrid._llama_cpp.llama import Llama as Stock
from llamahybrid._native.model import Model
from llamahybrid._replies import image_parts, python_types, schemas
from llamahybrid._replies.chat_request import ChatRequest, is_plain
from llamahybrid._replies.templates import Template

OWN_TEMPLATE = "chat_template.default"
IMAGES = "images"  # among a call's options, once they have been read
NEEDING_TEMPLATE = (
    "functions",
    "tools",
    "chat_template_kwargs",
    "continue_final_message",
    "reasoning_effort",
)


class OwnTemplate:
    """Says when a chat goes through the model's own template. It is read on first use."""

    def __init__(self, model: Model, *, exists: bool, guessed_format: str | None) -> None:
        self._model, self._exists, self.guessed_format = model, exists, guessed_format
        self._template: Template | None = None

    def get(self) -> Template | None:
        if self._exists and not self._template:
            self._template = Template(self._model)
        return self._template

    def with_images_read(self, llm: Stock, options: Json, *, has_encoder: bool) -> Json:
        """To be called without the model's lock, as it may download them. A handler reads its own."""
        is_ours = has_encoder or llm.chat_format in (OWN_TEMPLATE, self.guessed_format)
        if llm.chat_handler or not (is_ours and image_parts.has_images(options["messages"])):
            return options
        if not has_encoder:
            raise ValueError(
                "a message has an image: load the model with its vision file, as mmproj"
            )
        marked, images = image_parts.with_markers(options["messages"])
        return {**options, "messages": marked, IMAGES: images}

    def for_chat(self, llm: Stock, options: Json) -> Template | None:
        template = self.for_call(llm, is_needed=needs_template(options))
        if IMAGES in options and not template:
            raise ValueError("images need the model's own chat template, and no chat_format")
        return template

    def for_call(self, llm: Stock, *, is_needed: bool) -> Template | None:
        # The few templates that llama-cpp-python knows by heart keep its prompts, for plain chat.
        is_guessed = is_needed and llm.chat_format == self.guessed_format
        is_chosen = not llm.chat_handler and (llm.chat_format == OWN_TEMPLATE or is_guessed)
        return self.get() if is_chosen else None


def needs_template(options: Json) -> bool:
    asks_more = any(options[name] for name in NEEDING_TEMPLATE)
    return (
        asks_more
        or options["thinking_budget_tokens"] is not None
        or schemas.is_shown(options["response_format"])
        or not is_plain(options["messages"])
    )


def in_plain_json(options: Json, usual_variables: Json) -> dict[str, Any]:
    limits = {options["max_tokens"], options["max_completion_tokens"]} - {None}
    if len(limits) > 1:
        raise ValueError("max_tokens and max_completion_tokens differ: give one of them")
    return dict(options) | {
        "max_tokens": min(limits, default=None),
        "tools": options["tools"] and [python_types.tool(each) for each in options["tools"]],
        "tool_choice": python_types.tool_choice(options["tool_choice"]),
        "response_format": python_types.response_format(options["response_format"]),
        "chat_template_kwargs": {**usual_variables, **(options["chat_template_kwargs"] or {})},
    }


def conversation(template: Template, options: Json) -> ChatRequest:
    functions = [{"type": "function", "function": each} for each in options["functions"] or ()]
    return ChatRequest(
        template,
        options["messages"],
        tools=functions or options["tools"] or (),
        tool_choice=options["function_call"] or options["tool_choice"] or "auto",
        parallel=options["parallel_tool_calls"],
        response_format=options["response_format"],
        grammar=options["grammar"],
        variables=options["chat_template_kwargs"],
        continue_final_message=options["continue_final_message"],
        reasoning_effort=options["reasoning_effort"],
        images=options.get(IMAGES, ()),
    )

"""The files of `llamahybrid chat`: saved conversations and the input history; see docs/formats.md."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from llamahybrid._formats.files import PRIVATE, FileKind, read_text, replacing

Messages = list[dict[str, Any]]
HISTORY_VERSION, HISTORY_LENGTH = 2, 1000
LIBEDIT_HEADER = "_HiStOrY_V2_"  # some builds of Python have libedit in place of readline


def load_conversation(path: Path) -> Messages:
    """Any system prompt, then the user's and the assistant's messages in turn."""
    try:
        found = json.loads(read_text(path))
        messages = [each | {"role": each["role"].lower()} for each in found]
        roles = ["system"] * (len(found) % 2) + ["user", "assistant"] * (len(found) // 2)
        in_turn = isinstance(found, list) and [each["role"] for each in messages] == roles
        if in_turn and all(_is_content(each["content"]) for each in messages):
            return messages
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not a saved conversation, nor JSON: {error}") from None
    except (TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise ValueError(
        f"{path} is not a saved conversation: a JSON list of messages with a role and a text, "
        "the user's and the assistant's in turn after any system prompt"
    )


def _is_content(content: Any) -> bool:
    """An image must be in the file, so that opening it fetches nothing."""

    def is_part(part: Any) -> bool:
        if part["type"] == "image_url":
            return bool(part["image_url"]["url"].startswith("data:"))
        return part["type"] == "text" and isinstance(part["text"], str)

    return isinstance(content, str) or (isinstance(content, list) and all(map(is_part, content)))


def _is_conversation(path: Path) -> bool:
    try:
        load_conversation(path)
    except ValueError:
        return False
    return True


CONVERSATION = FileKind("a saved conversation", _is_conversation, private=True)


def save_conversation(path: Path, messages: Messages) -> None:
    with replacing(path, CONVERSATION) as temporary:
        temporary.write_text(json.dumps(messages, ensure_ascii=False, indent=2), encoding="utf-8")


def load_history(path: Path) -> list[str]:
    """Oldest first."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    try:
        if (found := json.loads(text))["version"] == HISTORY_VERSION:
            return list(map(str, found["entries"]))
    except (ValueError, TypeError, KeyError):
        pass
    lines = text.splitlines()  # version 1
    if lines[:1] != [LIBEDIT_HEADER]:
        return lines
    return [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), each) for each in lines[1:]]


def add_to_history(path: Path, entry: str) -> None:
    """The file is read again, as another chat may have added to it."""
    entries = [*load_history(path), entry][-HISTORY_LENGTH:]
    with replacing(path, PRIVATE) as temporary:
        temporary.write_text(json.dumps({"version": HISTORY_VERSION, "entries": entries}, indent=0))

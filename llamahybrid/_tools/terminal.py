"""Printing text that comes from a model or a file, which must not command the terminal."""

from __future__ import annotations

import re
from typing import Any

from rich.console import Console
from rich.text import Text

# With the lone surrogates that stand for a file name's undecodable bytes.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """With each control character but a tab or a newline spelled as Python spells it."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


class TextConsole(Console):
    """Shows every string as it is: it reads no markup, emoji codes or control characters in it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

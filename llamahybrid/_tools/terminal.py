"""Printing text that comes from a model or a file, which must not command the terminal."""

from __future__ import annotations

from typing import Any

from rich.console import Console
from rich.text import Text

from llamahybrid._formats.escaping import printable as printable


class TextConsole(Console):
    """Shows every string as it is: it reads no markup, emoji codes or control characters in it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

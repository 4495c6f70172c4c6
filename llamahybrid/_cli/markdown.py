"""Markdown for the terminal that hides nothing a model wrote.

Models write code and paths outside backticks, where Markdown would eat parts of `Vec<String>`,
`__init__.py`, `a[i](x)` or `src/*.py`. So HTML, links, entities, escapes and italics are left as they are.
"""

from __future__ import annotations

import re
from collections import Counter
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

Lines = list[list[Segment]]
MARKS = re.compile(r"\*+|_+")
# Two stars at the start or the end of a word. Languages without spaces may have them anywhere.
BOLD_MARK = re.compile(r"(?<![!-')-~])\*\*(?![*/])|(?<!/)\*\*(?=[.,:;!?)]*(?![!-~]))")
FENCE_LANGUAGE = re.compile(r"(?m)^[ >]*(```+|~~~+) *[\w+#.-]*")


def _marks_as_text(state: StateInline, silent: bool) -> bool:
    marks = MARKS.match(state.src, state.pos, state.posMax)
    if not marks or BOLD_MARK.match(state.src, state.pos):
        return False
    if not silent:
        state.pending += marks[0]
    state.pos = marks.end()
    return True


_parser = MarkdownIt("zero").enable(
    ["blockquote", "code", "fence", "heading", "hr", "list", "table", "backticks", "emphasis"]
)
_parser.inline.ruler.before("emphasis", "marks_as_text", _marks_as_text)


class _FoldingTable(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for part in super().__rich_console__(console, options):
            for column in part.columns if isinstance(part, Table) else ():
                column.overflow = "fold"
            yield part


class _Markdown(markdown.Markdown):
    elements: ClassVar = markdown.Markdown.elements | {"table_open": _FoldingTable}

    def __init__(self, text: str) -> None:
        super().__init__("", code_theme="ansi_dark")
        self.parsed = _parser.parse(text)


def _letters_and_digits(text: str) -> Counter[str]:
    return Counter(filter(str.isalnum, text))


def rendered(console: Console, text: str) -> Lines:
    """As plain text if Markdown would drop or change some, such as a table's extra cells."""
    lines = console.render_lines(_Markdown(text), pad=False)
    shown = "".join(segment.text for line in lines for segment in line)
    if _letters_and_digits(FENCE_LANGUAGE.sub("", text)) - _letters_and_digits(shown):
        return console.render_lines(Text(text.strip("\n")), pad=False)
    return lines[1:] if lines and not lines[0] else lines  # some blocks bring a blank line

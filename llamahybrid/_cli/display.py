"""Shows a reply as it streams: Markdown in a terminal, plain text in a pipe."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.segment import Segment
from rich.text import Text

from llamahybrid._cli import markdown
from llamahybrid._tools.terminal import printable

Show = Callable[[str, bool], None]  # a piece of text, and whether it is reasoning
FENCE = re.compile(r"^ *(```|~~~)", re.MULTILINE)
BLOCK_END = re.compile(r"\n\n+(?=\S)")


class _Screen:
    """Finished blocks are printed once; only the last one is drawn again and again."""

    def __init__(self, console: Console, status: Callable[[], str]) -> None:
        self._console, self._status = console, status
        self._open, self._reasoning = "", False

    def add(self, piece: str, reasoning: bool) -> None:
        if reasoning != self._reasoning:
            self.finish(len(self._open))
            self._reasoning = reasoning
        searched = max(0, len(self._open) - 2)
        self._open += printable(piece.replace("\r", ""))
        if (end := BLOCK_END.search(self._open, searched)) and not len(
            FENCE.findall(self._open[: end.start()])
        ) % 2:
            self.finish(end.end())

    def finish(self, length: int | None = None) -> None:
        done = self._open[:length]
        self._open = self._open[len(done) :]
        if done.strip():
            lines = self._lines(done)
            self._console.print(_Lines([*lines, []]), end="")

    def _lines(self, text: str) -> markdown.Lines:
        if self._reasoning:
            return self._console.render_lines(Text(text.strip(), "dim"), pad=False)
        return markdown.rendered(self._console, text)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield _Lines(self._lines(self._open)[-max(1, console.height - 3) :])
        yield Text(self._status(), "dim")


class _Lines:
    def __init__(self, lines: markdown.Lines) -> None:
        self._lines = lines

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self._lines:
            yield from (*line, Segment.line())


def _print_plain(piece: str, reasoning: bool) -> None:
    """A pipe or a file gets the exact text."""
    stream = sys.stderr if reasoning else sys.stdout
    print(printable(piece) if stream.isatty() else piece, end="", flush=True, file=stream)


@contextlib.contextmanager
def showing(status: Callable[[], str]) -> Iterator[Show]:
    if not (console := Console()).is_terminal:
        try:
            yield _print_plain
        finally:
            print(flush=True)
        return
    screen = _Screen(console, status)
    with Live(screen, console=console, transient=True, refresh_per_second=8):
        try:
            yield screen.add
        finally:
            screen.finish()

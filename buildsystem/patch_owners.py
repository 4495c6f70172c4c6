"""Divides the edits of one upstream file among the patches that they belong to.

A patch owns the lines that it adds and removes. They are recognised by their text, so ownership
survives a move to a newer upstream, and a hunk can be moved by hand from one patch to another.
"""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass


class NoOwnerError(Exception):
    """Its argument is the edited line."""


@dataclass
class Line:
    sign: str  # "+", "-" or " "
    text: str
    owner: str | None = None


def changed_lines(patch: str, name: str) -> set[str]:
    """Those of one file, each with its sign."""
    sections = re.split(r"^--- a/\S+\n\+\+\+ b/(\S+)\n", patch, flags=re.MULTILINE)[1:]
    hunks = dict(zip(sections[::2], sections[1::2], strict=True)).get(name, "")
    return set(re.findall(r"^[-+].*\n", hunks, re.MULTILINE))


def compared(old: Sequence[str], new: Sequence[str]) -> list[Line]:
    lines = []
    for kind, old_start, old_end, start, end in difflib.SequenceMatcher(
        None, old, new
    ).get_opcodes():
        lines += [Line(" " if kind == "equal" else "-", text) for text in old[old_start:old_end]]
        lines += [Line("+", text) for text in new[start:end] if kind != "equal"]
    return lines


def _nearest(lines: Sequence[Line], index: int, among: Collection[str]) -> str | None:
    """The lines before come first: a closing brace belongs with what it closes."""
    around = itertools.chain(reversed(lines[:index]), lines[index:])
    return next((line.owner for line in around if line.owner in among), None)


def assign(lines: Sequence[Line], known: Mapping[str, set[str]], chosen: str | None) -> None:
    """`known` has the changed lines of each patch that touches the file. `chosen` takes new ones."""
    blocks = [
        list(block)
        for same, block in itertools.groupby(lines, lambda line: line.sign == " ")
        if not same
    ]
    edits = [line for block in blocks for line in block]

    def claimants(line: Line) -> list[str]:
        return [patch for patch, changed in known.items() if line.sign + line.text in changed]

    def has_words(line: Line) -> bool:
        return bool(re.search(r"\w", line.text))

    for line in filter(has_words, edits):
        if len(found := claimants(line)) < 2:
            line.owner = found[0] if found else chosen
    anyone = [*known, *([chosen] if chosen else [])]
    for block in blocks:
        for index, line in enumerate(block):
            among = claimants(line) if has_words(line) else []
            line.owner = line.owner or _nearest(block, index, among or anyone)
    for index, line in enumerate(edits):
        if not line.owner:
            if not (among := claimants(line) or ([chosen] if chosen else anyone)) or (
                len(among) > 1 and has_words(line) and not claimants(line)
            ):
                raise NoOwnerError(line.text.strip())
            line.owner = _nearest(edits, index, among) or among[0]


def diffs(name: str, lines: Sequence[Line]) -> dict[str, str]:
    """By patch. Each applies to what the patches before it, in the order of their names, have left."""

    def after(applied: Collection[str]) -> list[str]:
        return [line.text for line in lines if (line.sign == "+") == (line.owner in applied)]

    owners = sorted({line.owner for line in lines if line.owner})
    return {
        owner: "".join(
            difflib.unified_diff(
                after(owners[:n]), after(owners[: n + 1]), f"a/{name}", f"b/{name}"
            )
        )
        for n, owner in enumerate(owners)
    }

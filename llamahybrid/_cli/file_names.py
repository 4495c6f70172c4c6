"""Printing the name of a file on the hub, which its uploader chose."""

from __future__ import annotations

from llamahybrid._formats.escaping import printable


def one_line(text: object) -> str:
    """A newline or a tab in a name could pass for another row of a table."""
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")

"""Checks that the C++ sources include each other in one direction only, as import-linter does for Python."""

from __future__ import annotations

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

CSRC = Path(__file__).resolve().parent.parent / "llamahybrid/csrc"
PUBLIC_HEADER = "llamahybrid.h"
# A folder includes only from itself and from the rows above it.
LAYERS = [
    "base",
    "graph options policy cpu/kernels grammar",
    "memory cuda chat flags prompt_cache",
    "disk speculative server bridge",
    "cpu",
    "cpu/ops",
    "cache draft",
    "prefill",
    "probe api emulator",
]
RANK = {folder: rank for rank, row in enumerate(LAYERS) for folder in row.split()}


def includes(root: Path) -> dict[str, list[str]]:
    """What each source file includes in quotes."""
    return {
        path.relative_to(root).as_posix(): re.findall(
            r'^\s*#\s*include "(.+?)"', path.read_text(encoding="utf-8"), re.MULTILINE
        )
        for path in sorted(root.rglob("*"))
        if path.suffix in (".h", ".hpp", ".cpp", ".cuh")
    }


def _folder(name: str) -> str:
    return name.rpartition("/")[0]


def _module(name: str) -> str:
    """A header and its source file count as one."""
    return name.rpartition(".")[0]


def faults(root: Path = CSRC) -> Iterator[str]:
    files = includes(root)
    modules: dict[str, set[str]] = {}
    for name, included in files.items():
        folder = _folder(name)
        if folder not in RANK:
            if name != PUBLIC_HEADER:
                yield f"{name} is in no layer"
            continue
        for other in included:
            if f"{folder}/{other}" in files or ".." in other:
                yield f"{name} must include {other} by its path from csrc"
            elif other in files and _folder(other) in RANK:
                if _folder(other) != folder and RANK[_folder(other)] >= RANK[folder]:
                    yield f"{name} includes {other}, which is not in an earlier layer"
                if _module(other) != _module(name):
                    modules.setdefault(_module(name), set()).add(_module(other))
    try:
        graphlib.TopologicalSorter(modules).prepare()
    except graphlib.CycleError as error:
        yield f"these include each other in a circle: {', '.join(error.args[1])}"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)

"""The optional use of matplotlib."""

from __future__ import annotations

import contextlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llamahybrid._formats.files import FileKind, StrPath, replacing

FORMATS = ("png", "svg", "pdf")
SIGNATURE = re.compile(rb"(Software\0|<dc:title>|/Creator \()Matplotlib v")
METADATA_BYTES = 1 << 16  # at a file's start or, in a PDF, at its end


def _is_chart(path: Path) -> bool:
    """Matplotlib signs its files, which tells them from a user's photos and documents."""
    with path.open("rb") as file:
        start = file.read(METADATA_BYTES)
        file.seek(max(0, path.stat().st_size - METADATA_BYTES))
        is_picture = start.startswith((b"\x89PNG", b"<?xml", b"%PDF"))
        return is_picture and bool(SIGNATURE.search(start + file.read()))


CHART = FileKind("a chart", _is_chart)


def check_chart(path: StrPath) -> None:
    """For before the work that a chart is to show."""
    if not importlib.util.find_spec("matplotlib"):
        raise ImportError("charts need matplotlib: pip install matplotlib")
    if Path(path).suffix[1:].lower() not in FORMATS:
        raise ValueError(f"{path} must end in one of .{', .'.join(FORMATS)}")
    CHART.check_output(path)


@contextlib.contextmanager
def figure_at(path: StrPath, size: tuple[float, float]) -> Iterator[Any]:
    check_chart(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}):  # a file's name may have dollar signs
        yield (figure := Figure(figsize=size, layout="constrained"))
        with replacing(path, CHART) as temporary:
            figure.savefig(temporary, format=Path(path).suffix[1:].lower(), dpi=110)

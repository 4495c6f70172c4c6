"""Checks of single values. llama.cpp would abort on many of the wrong ones."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any, cast

# The engine's header is read as text, as this layer needs no native library.
ENGINE_HEADER = (resources.files("llamahybrid") / "csrc/llamahybrid.h").read_text(encoding="utf-8")
OFFLOAD_BATCH = int(re.findall(r"LH_OFFLOAD_BATCH = (\d+)", ENGINE_HEADER)[0])
LONGEST_KEY = 127


def check_number(
    name: str, value: object, most: float, *, least: int = 0, whole: bool = False
) -> None:
    if value is None:
        return
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be a {'whole ' if whole else ''}number, not {value!r}")
    if not least <= cast(float, value) <= most:
        limits = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {limits}, not {value}")


def checked_path(name: str, path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a path, not {path!r}")
    if not (text := os.fsdecode(path)) or re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"{name} is empty, or has characters that llama.cpp cannot take: {path!r}")
    return text


def checked_mapping(name: str, mapping: object) -> dict[str, Any]:
    if not isinstance(mapping, Mapping) or not all(
        isinstance(key, str) and len(key.encode()) <= LONGEST_KEY for key in mapping
    ):
        raise TypeError(f"{name} must be a dict whose keys are short strings, not {mapping!r}")
    return dict(mapping)

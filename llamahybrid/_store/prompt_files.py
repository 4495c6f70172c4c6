"""The prompt cache's folder: whose prompts may go there, how much it holds, and emptying it."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from llamahybrid._formats.permissions import create_private_folder
from llamahybrid._store.fingerprints import UNKNOWN, Weights
from llamahybrid._store.folders import prompts_folder

KINDS = ("kv", "checkpoint", "reply")
FILE_NAME = re.compile(rf"[0-9a-f]{{32}}\.(?P<kind>{'|'.join(KINDS)})(?P<unfinished>\.\d+\.part)?")


class Place(NamedTuple):
    folder: Path
    weights: str  # see `lh_new_prompt_cache`


class PromptFile(NamedTuple):
    path: Path
    kind: str  # one of KINDS, or "unfinished"
    size: int
    last_used: float


def place_for(origin: Mapping[str, object]) -> Place | None:
    """`origin` has the `Weights` of each file, and what else the keys and values depend on."""
    if any(isinstance(each, Weights) and str(each) == UNKNOWN for each in origin.values()):
        message = "prompts are not kept on disk, as the model's file changed while it loaded"
        warnings.warn(message, RuntimeWarning, stacklevel=5)
        return None
    create_private_folder(folder := prompts_folder())
    return Place(folder, str({name: str(value) for name, value in origin.items()}))


def files() -> Iterator[PromptFile]:
    """Running models may add and remove files meanwhile."""
    for path in prompts_folder().glob("*"):
        if name := FILE_NAME.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                kind = "unfinished" if name["unfinished"] else name["kind"]
                yield PromptFile(path, kind, status.st_size, status.st_mtime)


def clear() -> tuple[list[PromptFile], list[PromptFile]]:
    """The files that are gone, and those that stay: Windows removes none while it is being read."""
    removed: list[PromptFile] = []
    kept: list[PromptFile] = []
    for file in list(files()):
        try:
            file.path.unlink(missing_ok=True)
            removed.append(file)
        except PermissionError:
            kept.append(file)
    return removed, kept

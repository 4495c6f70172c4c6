"""Reading text as users have it, and writing so that a crash never leaves half a file."""

from __future__ import annotations

import codecs
import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from platformdirs import user_cache_path

StrPath = str | os.PathLike[str]


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("LLAMAHYBRID_CACHE") or user_cache_path("llamahybrid"), name)


def read_text(path: StrPath) -> str:
    """UTF-8, or UTF-16 or 32 with a byte order mark; with any kind of line ending."""
    with Path(path).open("rb") as file:
        start = file.read(4)
    encoding = "utf-8-sig"
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        encoding = "utf-32"
    elif start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    try:
        text = Path(path).read_text(encoding=encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} is not text: it holds NUL bytes")
    return text


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yields a temporary path to write; it takes the place of `path` if the block succeeds."""
    target = Path(path).resolve()  # a symbolic link stays one
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f"{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)

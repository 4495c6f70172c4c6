"""Reading text as users have it, and the one way in which files are written."""

from __future__ import annotations

import contextlib
import ctypes
import io
import json
import os
import secrets
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from llamahybrid._formats.permissions import create_private_file

if sys.platform == "win32":
    import msvcrt

StrPath = str | os.PathLike[str]
STANDARD_INPUT = "-"


def text_lines(path: StrPath, longest: int = 1 << 16) -> Iterator[str]:
    """UTF-8, 16 or 32, with any kind of line ending. A line longer than `longest` comes in parts."""
    piped = path == STANDARD_INPUT
    with open(sys.stdin.fileno() if piped else path, "rb", closefd=not piped) as file:
        path = "the standard input" if piped else path
        with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4])) as text:
            try:
                while line := text.readline(longest):
                    if "\0" in line:
                        raise ValueError(f"{path} is not text: it holds NUL bytes")
                    yield line
            except UnicodeDecodeError as error:
                fault = error.object[error.start : error.end].hex(" ")
                raise ValueError(
                    f"{path} is not UTF-8 text (it holds the bytes {fault}); save it as UTF-8"
                ) from None


def text_files(paths: Sequence[StrPath]) -> list[StrPath]:
    """These files, and those in these folders that are text and not hidden. It warns of what it skips."""
    found: list[StrPath] = []
    for path in paths:
        inside = Path(path).is_dir()
        for file in _visible_files(Path(path)) if inside else [path]:
            try:
                if (file == STANDARD_INPUT or not Path(file).is_file()) or _holds_text(file):
                    found.append(file)  # a pipe can be read only once
                else:
                    warnings.warn(f"{file} is skipped: it holds no text", stacklevel=2)
            except ValueError as error:
                if not inside:
                    raise
                warnings.warn(f"skipped: {error}", stacklevel=2)
    if paths and not found:
        raise ValueError(f"{', '.join(map(str, paths))} holds no text")
    return found


def _visible_files(folder: Path) -> list[StrPath]:
    files = sorted(each.relative_to(folder) for each in folder.rglob("*") if each.is_file())
    return [folder / each for each in files if not any(p.startswith(".") for p in each.parts)]


def _holds_text(path: StrPath) -> bool:
    return any(map(str.strip, text_lines(path)))


def read_text(path: StrPath) -> str:
    return "".join(text_lines(path))


@dataclass(frozen=True)
class FileKind:
    name: str  # with its article
    recognises: Callable[[Path], bool]
    private: bool = False  # it holds the user's text

    @classmethod
    def starting_with(cls, magic: bytes, name: str) -> FileKind:
        return cls(name, lambda path: first_bytes(path, len(magic)) == magic)

    def check_output(self, path: StrPath) -> None:
        """Raises ValueError unless the path is free, or has an empty file or one of this kind."""
        target = Path(path)
        if target.is_dir():
            raise ValueError(f"{path} is a folder: give the name of a file")
        if target.exists() and not target.is_file():
            raise ValueError(f"{path} is a device or a pipe: give the name of a file")
        if target.exists() and target.stat().st_size and not self.recognises(target):
            raise ValueError(f"{path} is not {self.name}, and would be lost: choose another name")


# For files whose names the user does not choose.
INTERNAL = FileKind("a file of llamahybrid's", lambda _: True)
PRIVATE = FileKind(INTERNAL.name, INTERNAL.recognises, private=True)


def first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


@contextlib.contextmanager
def replacing(path: StrPath, kind: FileKind = INTERNAL) -> Iterator[Path]:
    """Yields a temporary path to write; it takes the place of `path` if the block succeeds.

    So a file appears whole or not at all, and never replaces a file of another kind.
    """
    kind.check_output(path)
    target = Path(path).resolve()  # a symbolic link stays one
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f"{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        if kind.private:
            create_private_file(temporary)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists() and not kind.private:
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_sparse(path: Path, start: bytes, size: int) -> None:
    """A file of this size, whose zeros after `start` take no room."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        if sys.platform == "win32":
            handle, returned = (
                ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())),
                ctypes.c_ulong(),
            )
            set_sparse = handle, 0x900C4, None, 0, None, 0, ctypes.byref(returned), None
            if not ctypes.windll.kernel32.DeviceIoControl(*set_sparse):
                raise OSError(f"the drive of {path} has no sparse files; set TEMP to one with NTFS")
        file.write(start)
        if size > len(start):
            file.seek(size - 1)
            file.write(b"\0")

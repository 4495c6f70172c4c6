"""Opens the libraries, and brings their log to Python."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cffi

from llamahybrid._settings.limits import ENGINE_HEADER

try:
    from llamahybrid._llama_cpp import _logger
    from llamahybrid._llama_cpp import llama_cpp as llama
except ImportError as error:
    raise ImportError(
        f"llamahybrid's native library is not built ({error}). "
        "Install the package with `pip install .`, or run scripts/build in a checkout."
    ) from error

__all__ = ["llama"]

LIBRARY_FOLDER = Path(llama._lib._name).parent


def _declarations() -> str:
    return re.sub(r"\w+_API ", "", ENGINE_HEADER.split("// BEGIN CFFI")[1].split("// END CFFI")[0])


ffi: Any = cffi.FFI()
ffi.cdef(_declarations())
lib: Any = ffi.dlopen(llama._lib._name)
bridge: Any = ffi.dlopen(str(next(LIBRARY_FOLDER.glob("*llamahybrid-bridge.*"))))
# A DLL does not export the symbols of its dependencies.
ggml = ctypes.CDLL(str(next(LIBRARY_FOLDER.glob("*llamahybrid-ggml-base.*"))))


def text(pointer: Any) -> str:
    value = ffi.string(pointer)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def as_pointer(kind: str, value: Any) -> Any:
    """A ctypes structure, or an address from the ctypes layer, as a cffi pointer."""
    address = ctypes.addressof(value) if isinstance(value, ctypes.Structure) else value
    return ffi.cast(f"{kind} *", address)


def set_verbose(verbose: bool) -> None:
    address = ctypes.cast(_logger.llama_log_callback, ctypes.c_void_p).value
    lib.lh_route_log(as_pointer("void", address), verbose)


@contextlib.contextmanager
def with_native_errors(*kinds: type[Exception]) -> Iterator[None]:
    """Adds the reason that llama.cpp logged to an exception of these kinds."""
    lib.lh_capture_errors()
    try:
        try:
            yield
        finally:
            logged = lib.lh_take_errors()
    except kinds as error:
        lines = text(logged).splitlines()
        reasons = dict.fromkeys(re.sub(r"^[a-z_]+: +", "", line) for line in lines if line.strip())
        if not reasons:
            raise
        raise type(error)(f"{error}: {'; '.join(reasons)}") from None


def issue_warnings() -> None:
    """Turns what the cache has logged, on any thread, into Python warnings."""
    for line in text(lib.lh_take_warnings()).splitlines():
        warnings.warn(line, RuntimeWarning, stacklevel=3)


@atexit.register
def _shut_down() -> None:
    lib.lh_save_profiles()
    lib.lh_route_log(ffi.NULL, False)  # the callback dies with the interpreter
    issue_warnings()


set_verbose(False)

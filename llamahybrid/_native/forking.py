"""Keeps the CPU backend usable in a forked process, which has none of its parent's threads."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from typing import Any

from llamahybrid._native.library import LIBRARY_FOLDER

OMP_PAUSE_SOFT = 1


@functools.cache
def _end_openmp_threads() -> Any:
    """OpenMP's function for that, if the CPU backend in use has it. They start again when needed."""
    if sys.platform != "win32":
        for path in LIBRARY_FOLDER.glob("*ggml-cpu*"):
            with contextlib.suppress(OSError, AttributeError):
                pause = ctypes.CDLL(str(path), os.RTLD_NOLOAD).omp_pause_resource_all
                os.register_at_fork(before=functools.partial(pause, OMP_PAUSE_SOFT))
                return pause
    return None


def obstacle(*, on_gpu: bool, has_readers: bool) -> str:
    """Why a model that has just been loaded would not work after a fork; empty if it would."""
    has_openmp = _end_openmp_threads()
    return "its GPU" if on_gpu else "" if has_openmp and not has_readers else "its threads"

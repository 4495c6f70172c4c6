"""Keeps the CPU backend usable in a forked process, which has none of its parent's threads."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import weakref
from typing import Any

from llamahybrid._native.library import LIBRARY_FOLDER

OMP_PAUSE_SOFT = 1

_left_to_parent: weakref.WeakSet[contextlib.ExitStack] = weakref.WeakSet()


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


def _abandon_parents_models() -> None:
    """Freeing them would wait for threads, or call a driver, that the child does not have."""
    for resources in _left_to_parent:
        # A reference that is never dropped keeps their finalisers from running, also at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(resources.pop_all()))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_abandon_parents_models)


def prepare(resources: contextlib.ExitStack, *, on_gpu: bool, has_readers: bool) -> str:
    """For a model that has just been loaded. Returns what it would lack after a fork; empty if nothing."""
    if _end_openmp_threads() and not (on_gpu or has_readers):
        return ""
    _left_to_parent.add(resources)
    return "its GPU" if on_gpu else "its threads"

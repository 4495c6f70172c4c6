"""Who has made the call that this thread is running, and whether they still want it."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from contextvars import ContextVar

# An awaited call sets both for the thread that runs it.
cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)
awaiting_task: ContextVar[object] = ContextVar("awaiting_task", default=None)


class Cancelled(BaseException):
    """Not an Exception, so that no handler on the way takes it for a fault to recover from."""


def check_cancellation() -> None:
    if (event := cancelled.get()) and event.is_set():
        raise Cancelled


def caller() -> object:
    """A task, or else a thread."""
    with contextlib.suppress(RuntimeError):  # no event loop runs here
        if task := asyncio.current_task():
            return task
    return awaiting_task.get() or threading.current_thread()

"""Stops a call that runs on another thread, before its next batch."""

from __future__ import annotations

import threading
from contextvars import ContextVar

# Of the call that this thread is running.
cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Not an Exception, so that no handler on the way takes it for a fault to recover from."""


def check_cancellation() -> None:
    if (event := cancelled.get()) and event.is_set():
        raise Cancelled

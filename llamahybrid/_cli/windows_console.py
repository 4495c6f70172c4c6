"""For a command that waits for a child process in a console of Windows."""

from __future__ import annotations

import ctypes
import sys
import time

CTRL_C_EVENT = 0
GRACE_SECONDS = 5  # what Windows gives a process whose console closes
_handlers: list[object] = []  # Windows holds no reference to them


def wait_for_child(event: int) -> bool:
    """Runs on a thread of its own. The main thread ends the process as soon as the child has ended."""
    if event != CTRL_C_EVENT:
        time.sleep(GRACE_SECONDS)
    return False


def outlive_child_on_close() -> None:
    """The child ends with this process, and needs a moment to save its profile."""
    if sys.platform == "win32":
        _handlers.append(ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint32)(wait_for_child))
        ctypes.windll.kernel32.SetConsoleCtrlHandler(_handlers[-1], True)

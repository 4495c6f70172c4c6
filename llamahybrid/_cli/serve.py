"""`llamahybrid serve`: starts the patched llama-server. It keeps clear of the native library."""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from llamahybrid._cli import Parser, draft_flags, windows_console

EXAMPLE = """The first argument may be the model: a GGUF, or OWNER/REPO[:QUANT].
Without one, it offers all that `llamahybrid list` shows, or those in --models-dir.
Foreign web pages are refused unless --cors-origins names them; `*` counts only if you give it.

example:
  llamahybrid serve model.gguf --port 8080
"""
Launch = tuple[list[str], dict[str, str]]  # a command line and its environment


def planned_here(arguments: Sequence[str]) -> Launch:
    from llamahybrid._cli import server_command

    return server_command.launch(arguments)


def planned_in_a_child(arguments: Sequence[str]) -> Launch:
    """Planning makes a CUDA context, whose VRAM only the end of its process gives back."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "launch.json")
        command = [sys.executable, "-m", "llamahybrid._cli.server_command", str(answer), *arguments]
        if status := subprocess.run(command, check=False).returncode:
            sys.exit(status)
        line, environment = json.loads(answer.read_bytes())
    return line, environment


def _end_children_with_this_process() -> None:
    if sys.platform == "win32":
        kernel, handle = ctypes.WinDLL("kernel32"), ctypes.c_void_p
        kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = handle
        job = handle(kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = 0x2000  # JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, handle(kernel.GetCurrentProcess()))


def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        command, environment = planned_here(arguments)
        subprocess.run(command, env=environment, check=False)
        draft_flags.add(parser := Parser(usage=argparse.SUPPRESS, add_help=False))
        print(f"\n{parser.format_help()}\n{EXAMPLE}")
    elif sys.platform == "win32":  # which cannot replace a process
        command, environment = planned_in_a_child(arguments)
        _end_children_with_this_process()
        windows_console.outlive_child_on_close()
        signal.signal(
            signal.SIGINT, lambda *_: None
        )  # the server gets it too, and saves its profile
        sys.exit(subprocess.run(command, env=environment, check=False).returncode)
    else:
        command, environment = planned_here(arguments)
        os.execve(command[0], command, environment)

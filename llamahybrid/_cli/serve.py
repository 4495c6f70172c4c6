"""`llamahybrid serve`: the patched llama-server, given every flag as it was typed."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence

from llamahybrid._native import LIBRARY_FOLDER, devices

EXAMPLE = """example:
  llamahybrid serve -m model.gguf -ngl 99 -fa on --n-cpu-moe 40 --moe-cache-mib 3200 \\
      --moe-cache-hybrid --moe-cache-profile model.moeprof
"""


def main(arguments: Sequence[str]) -> None:
    command = [str(LIBRARY_FOLDER / "llama-server"), *arguments]
    environment = dict(os.environ)
    if devices.emulation():
        devices.follow_environment()  # raises here for a wrong description; the server would not
        environment["GGML_BACKEND_PATH"] = str(devices.emulator_library())
    if {"-h", "--help"} & set(arguments):
        subprocess.run(command, env=environment, check=False)
        print(f"\n{EXAMPLE}")
    elif sys.platform == "win32":  # which cannot replace a process
        sys.exit(subprocess.run(command, env=environment, check=False).returncode)
    else:
        os.execve(command[0], command, environment)

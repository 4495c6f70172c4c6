"""Lets Ninja find MSVC outside a developer prompt.

CMake's usual generator on Windows compiles CUDA only through a Visual Studio extension, which
NVIDIA's wheels lack. It cannot use ROCm's compiler, and fails on the long paths of Vulkan's build.
"""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import MutableMapping
from pathlib import Path

from buildsystem.choice import RefusalError

TOOLS = "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"


def _setup_script(environment: MutableMapping[str, str]) -> Path:
    programs = environment.get("PROGRAMFILES(X86)", "")
    vswhere = Path(programs, "Microsoft Visual Studio/Installer/vswhere.exe")
    query = [
        "-latest",
        "-products",
        "*",
        "-requires",
        TOOLS,
        "-property",
        "installationPath",
        "-utf8",
    ]
    found = (
        vswhere.exists() and subprocess.check_output([vswhere, *query], encoding="utf-8").strip()
    )
    if not found:
        raise RefusalError(
            "a build for the GPU needs Microsoft's compiler: install Visual Studio Build Tools, "
            "with 'Desktop development with C++'"
        )
    return Path(found, "VC/Auxiliary/Build/vcvars64.bat")


def use_ninja(environment: MutableMapping[str, str]) -> None:
    if environment.setdefault("CMAKE_GENERATOR", "Ninja") != "Ninja":
        return
    if environment.get("VSCMD_ARG_TGT_ARCH") != "x64" or not shutil.which("cl"):
        command = f'cmd /d /u /s /c ""{_setup_script(environment)}" >nul && set"'
        for line in subprocess.check_output(command, encoding="utf-16-le").splitlines():
            name, _, value = line.partition("=")
            if name:
                environment[name] = value
    for name in ("CC", "CXX"):  # Ninja would prefer a MinGW on the path
        environment.setdefault(name, "cl")

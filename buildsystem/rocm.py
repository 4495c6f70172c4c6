"""Finds a ROCm that can build ggml for this machine's AMD cards."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from buildsystem.choice import Choice

ON_WINDOWS = sys.platform == "win32"
USUAL_ROOT = "/opt/rocm"
OLDEST = (6, 3)  # as ggml's build demands
HEADERS = ("hip/hip_version.h", "hipblas/hipblas.h", "rocblas/rocblas.h")
# As AMD's packages, Fedora's and Windows's lay them out.
COMPILER_FOLDERS = ("llvm/bin", "lib/llvm/bin", "lib64/rocm/llvm/bin", "bin")
KERNEL_FOLDERS = ("lib*/rocblas", "lib/*/rocblas", "bin/rocblas")
NAMES_TARGETS = {"GPU_TARGETS", "AMDGPU_TARGETS", "CMAKE_HIP_ARCHITECTURES"}
TARGET = r"gfx[0-9a-f]{3,4}"


def _roots() -> list[Path]:
    hipconfig = shutil.which("hipconfig")
    beside = hipconfig and Path(hipconfig).resolve().parent.parent
    named = [os.environ.get("ROCM_PATH"), os.environ.get("HIP_PATH"), USUAL_ROOT, beside]
    return [Path(root) for root in named if root]


def _is_whole_and_recent(root: Path) -> bool:
    headers = [root / "include" / name for name in HEADERS]
    if not all(map(os.path.isfile, headers)):
        return False
    version = re.findall(r"#define HIP_VERSION_M(?:AJ|IN)OR (\d+)", headers[0].read_text())
    return tuple(map(int, version)) >= OLDEST


def _program(root: Path, name: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join(str(root / each) for each in COMPILER_FOLDERS))


def _targets(root: Path) -> list[str]:
    """The cards that rocBLAS has kernels for. On any other, it aborts at the first prompt."""
    if not (lister := _program(root, "amdgpu-arch") or _program(root, "offload-arch")):
        return []
    listed = subprocess.run([lister], capture_output=True, errors="replace").stdout
    folders = [folder for pattern in KERNEL_FOLDERS for folder in root.glob(pattern)]
    kernels = " ".join(path.name for folder in folders for path in folder.rglob("*gfx*"))
    cards = set(re.findall(TARGET, listed))
    return sorted(cards & set(re.findall(TARGET, kernels)) if kernels else cards)


def choose(given: Mapping[str, str]) -> Choice | None:
    for root in filter(_is_whole_and_recent, _roots()):
        compiler = _program(root, "clang++")
        targets = [] if NAMES_TARGETS & given.keys() else _targets(root)
        if not compiler or not (targets or NAMES_TARGETS & given.keys()):
            continue
        clang = Path(compiler).as_posix()
        defines = {"GGML_HIP": "ON", "CMAKE_PREFIX_PATH": root.as_posix()}
        if targets:
            defines["GPU_TARGETS"] = ";".join(targets)
        if ON_WINDOWS:  # where CMake lacks the language HIP
            defines |= {
                "CMAKE_CXX_COMPILER": clang,
                "CMAKE_C_COMPILER": "".join(clang.rsplit("++", 1)),
            }
        else:
            defines["CMAKE_HIP_COMPILER"] = clang
        reason = f"building for {', '.join(targets) or 'AMD'} with ROCm in {root}"
        return Choice(defines, reason, needs_ninja=True)
    return None

"""Chooses for which NVIDIA cards to build, and with which toolkit."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildsystem.choice import WHEELS, Choice, RefusalError, is_on, native_module

nvidia = native_module("nvidia")
NAMES_A_TOOLKIT = {"CMAKE_CUDA_COMPILER", "CUDAToolkit_ROOT"}
ARCHITECTURES = "CMAKE_CUDA_ARCHITECTURES"
# These get the kernels of IQ1_S, IQ2_S and IQ3_S wrong. cmake/cuda.cmake refuses them too.
MISCOMPILING = ("13.2.51", "13.2.78")


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: str
    capabilities: set[int]


def _compilers() -> list[Path]:
    roots = [os.environ.get(name) for name in ("CUDAToolkit_ROOT", "CUDA_PATH")]
    found = [
        shutil.which(os.environ.get("CUDACXX", "")),
        # Given a whole path, Python before 3.12 would not try it with `.exe`.
        *(shutil.which("nvcc", path=f"{root}/bin") for root in roots if root),
        shutil.which("nvcc"),
        shutil.which("/usr/local/cuda/bin/nvcc"),
    ]
    return [Path(nvcc).resolve() for nvcc in found if nvcc]


def _system_toolkit() -> Toolkit | None:
    """The first that has all that ggml needs."""
    for nvcc in _compilers():
        root = nvcc.parent.parent
        folders = [root / "include", *root.glob("targets/*/include")]
        if all(
            any((each / name).exists() for each in folders) for name in ("cublas_v2.h", "nvml.h")
        ):
            said = "".join(
                subprocess.run([nvcc, flag], capture_output=True, errors="replace").stdout
                for flag in ("--version", "--list-gpu-code")
            )
            if version := re.search(r"\bV(\d+\.\d+\.\d+)", said):
                return Toolkit(nvcc, version[1], set(map(int, re.findall(r"sm_(\d+)", said))))
    return None


def _flaw(toolkit: Toolkit, cards: Sequence[Any]) -> str | None:
    if toolkit.version in MISCOMPILING:
        return f"is {toolkit.version}, whose code makes some quants write gibberish"
    if nvidia.obstacle(cards, int(toolkit.version.partition(".")[0])) or any(
        card.capability not in (None, *toolkit.capabilities) for card in cards
    ):
        return "does not suit this card and driver"
    return None


def choose(given: Mapping[str, str], cards: Sequence[Any]) -> Choice:
    defines = {"GGML_CUDA": "ON"}
    if cards:
        # Without PTX, which a driver older than the toolkit could not compile.
        codes = sorted(
            {f"{card.capability}-real" if card.capability else "native" for card in cards}
        )
        defines[ARCHITECTURES] = ";".join(codes)
    target = f"building for {', '.join(card.name for card in cards) or 'CUDA'}"
    if NAMES_A_TOOLKIT & given.keys():
        return Choice(defines, f"{target} with the toolkit given", needs_ninja=True)
    toolkit = None if is_on(given.get(WHEELS)) else _system_toolkit()
    flaw = toolkit and _flaw(toolkit, cards)
    if toolkit and not flaw:
        defines["CMAKE_CUDA_COMPILER"] = toolkit.nvcc.as_posix()
        return Choice(defines, f"{target} with {toolkit.nvcc}", needs_ninja=True)
    if obstacle := nvidia.obstacle(cards):
        raise RefusalError(obstacle)
    reason = f"{target} with NVIDIA's wheels" + (f", as {toolkit.nvcc} {flaw}" if toolkit else "")
    return Choice(defines | {WHEELS: "ON"}, reason, is_warning=bool(toolkit), needs_ninja=True)

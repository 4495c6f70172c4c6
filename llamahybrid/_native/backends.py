"""Loads ggml's backends. A GPU's is built with the package, or installed apart as a plug-in."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from llamahybrid._native import dll_folders, nvidia
from llamahybrid._native.library import LIBRARY_FOLDER, ffi, lib, with_native_errors

PLUGINS = ("cuda", "vulkan")  # the faster first; with both loaded, one card would count twice
GPU_BACKENDS = ("CUDA", "HIP", "VULKAN")


@dataclass(frozen=True)
class Backend:
    name: str  # in capitals
    path: Path
    problem: str | None = None  # why it offers no GPU

    @property
    def is_plugin(self) -> bool:
        return self.path.parent != LIBRARY_FOLDER


def _folders_of(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _in_folder(folder: Path) -> list[Backend]:
    pattern = re.compile(r"(?:lib)?ggml-([a-z]+)[\w.-]*\.(?:so|dll)")
    names = filter(None, map(pattern.fullmatch, sorted(path.name for path in folder.iterdir())))
    return [Backend(name[1].upper(), folder / name[0]) for name in names]


def _unbuilt_card(backend: Backend) -> str | None:
    """CUDA would abort at the first kernel."""
    listing = backend.path.with_name("cuda-architectures.txt")
    if backend.name != "CUDA" or not listing.exists():
        return None
    built = re.findall(r"(\d+)[af]?(-real)?", listing.read_text())
    try:
        cards = nvidia.cards() if built else []
    except nvidia.DriverError:
        return None
    unbuilt = [
        card.name
        for card in cards
        if card.capability
        and not any(
            int(code) <= card.capability and (not real or int(code) // 10 == card.capability // 10)
            for code, real in built
        )
    ]
    if cards and len(unbuilt) == len(cards):
        return f"it was built for another card than the {unbuilt[0]}"
    return None


def _unload_if_useless(backend: Backend) -> Backend:
    if backend.problem:
        lib.lh_unload_backend(b"ROCm" if backend.name == "HIP" else backend.name.encode())
    return backend


def _tried(backend: Backend) -> Backend:
    pins = [folder / "pin.json" for folder in (backend.path.parent, LIBRARY_FOLDER.parent)]
    if backend.is_plugin and pins[0].read_bytes().split() != pins[1].read_bytes().split():
        return replace(backend, problem="it is the plug-in of another release of llamahybrid")
    try:
        if sys.platform == "win32":
            dll_folders.add(dll_folders.needed(backend.path, _folders_of("nvidia")))
        ctypes.CDLL(str(backend.path))  # ggml's loader gives no reason, and ignores DLL directories
        with with_native_errors(OSError):
            if not lib.lh_load_gpu_backend(os.fsencode(backend.path)):
                raise OSError("it finds no GPU")
    except OSError as error:
        return replace(backend, problem=str(error))
    return replace(backend, problem=_unbuilt_card(backend))


def _load() -> list[Backend]:
    found = [
        _tried(each) if each.name in GPU_BACKENDS else each for each in _in_folder(LIBRARY_FOLDER)
    ]
    lib.lh_load_backends(os.fsencode(LIBRARY_FOLDER))
    for backend in found:
        _unload_if_useless(backend)
    for name in PLUGINS:
        for folder in _folders_of(f"llamahybrid_{name}"):
            if not lib.lh_local_gpus(ffi.NULL, 0) and name.upper() not in (
                each.name for each in found
            ):
                found += [_unload_if_useless(_tried(each)) for each in _in_folder(folder)]
    return found


FOUND = _load()


def names() -> list[str]:
    """Whether or not they could be loaded."""
    return sorted({backend.name for backend in FOUND})


def problems() -> dict[str, str]:
    return {backend.name: backend.problem for backend in FOUND if backend.problem}


def server_environment() -> dict[str, str]:
    """Gives llama.cpp's programs the GPU backend that this process uses."""
    environment = {"CUDA_VISIBLE_DEVICES": "-1"} if "CUDA" in problems() else {}
    for backend in FOUND:
        if backend.is_plugin and not backend.problem:
            environment["GGML_BACKEND_PATH"] = str(backend.path)
    return environment

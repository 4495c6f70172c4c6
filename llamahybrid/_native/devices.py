"""The GPUs that a model can use: local, remote and emulated."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamahybrid._native import LIBRARY_FOLDER, ffi, lib, llama, text, with_native_errors

EMULATE = "LLAMAHYBRID_EMULATE"

_registry_lock = threading.Lock()
_registered_emulation = ""


@dataclass(frozen=True)
class Gpu:
    handle: int
    name: str
    description: str
    free_bytes: int
    total_bytes: int
    integrated: bool

    @property
    def is_local(self) -> bool:
        return not self.name.startswith("RPC")


def emulation() -> str:
    """The emulated machine that the environment asks for, or ""."""
    return os.environ.get(EMULATE, "")


def kind_of_figures() -> str:
    return "modelled" if emulation() else "measured"


def emulator_library() -> Path:
    return next(LIBRARY_FOLDER.glob("*llamahybrid-emulated.*"))


def follow_environment() -> None:
    """Registers or removes the emulated device, if its variable has changed."""
    global _registered_emulation
    with _registry_lock, with_native_errors(ValueError):
        if emulation() != _registered_emulation:
            _registered_emulation = ""
            # It hooks into the CPU's backend, so its code must stay when ggml unloads it.
            ctypes.CDLL(str(emulator_library()))
            if not lib.lh_load_emulated_device(os.fsencode(emulator_library())):
                raise ValueError(f"cannot emulate {emulation()!r}")
            _registered_emulation = emulation()


def _list(fill: Callable[[Any, int], int]) -> list[Gpu]:
    found = ffi.new("struct lh_device[]", llama.LLAMA_MAX_DEVICES)
    return [
        Gpu(
            int(ffi.cast("uintptr_t", gpu.handle)),
            text(gpu.name),
            text(gpu.description),
            gpu.free_bytes,
            gpu.total_bytes,
            gpu.integrated,
        )
        for gpu in found[0 : min(fill(found, len(found)), len(found))]
    ]


def local_gpus() -> list[Gpu]:
    """The emulated device stands in for any real ones, whose time its clock would not see."""
    follow_environment()
    gpus = _list(lib.lh_local_gpus)
    if emulation():
        return [gpu for gpu in gpus if gpu.name.startswith("Emulated")]
    return [gpu for gpu in gpus if not gpu.integrated] or gpus[:1]


def remote_gpus(servers: str) -> list[Gpu]:
    gpus = []
    for server in map(str.strip, servers.split(",")):
        host, _, port = server.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise ValueError(f'rpc_servers must be "host:port,...", and {server!r} is not')
        with with_native_errors(ConnectionError):
            if not (found := _list(functools.partial(lib.lh_rpc_gpus, server.encode()))):
                raise ConnectionError(f"no ggml RPC server answers at {server}")
        gpus += found
    return gpus


def gpus(servers: str | None = None) -> list[Gpu]:
    """In the order in which llama.cpp gives them layers."""
    return (remote_gpus(servers) if servers else []) + local_gpus()


def now() -> float:
    """Seconds, on the virtual clock when the device is emulated."""
    return float(lib.lh_now())

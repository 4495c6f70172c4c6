"""How fast this machine is. With the emulated device, how fast the modelled one is."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, TypeVar

from llamahybrid._formats.files import StrPath
from llamahybrid._formats.tensor_data import Type
from llamahybrid._native import as_pointer, devices, ffi, lib, with_native_errors

Rates = TypeVar("Rates", "CpuRates", "GpuRates")
PROBED_TYPES = (Type.Q4_K, Type.Q5_K)


@dataclass(frozen=True)
class CpuRates:
    """GB/s over experts that are in no cache."""

    read_gbps: float
    fused_gbps: float  # our op
    stock_gbps: float  # llama.cpp's chain of ops


@dataclass(frozen=True)
class GpuRates:
    link_gbps: float
    pageable_gbps: float
    vram_gbps: float
    tflops: float
    kernel_us: float
    round_trip_us: float
    copy_us: float
    launch_us: float
    hand_over_us: float  # a CPU-GPU sync: to the CPU and back, through ggml's scheduler


# The fields here are the keys that `doctor`, `plan` and the stored measurements use.
IN_THE_ENGINE = {"link_gbps": "pcie_gbps", "hand_over_us": "sync_us"}


def _from_struct(kind: type[Rates], measured: Any) -> Rates:
    names = (IN_THE_ENGINE.get(field.name, field.name) for field in dataclasses.fields(kind))
    return kind(*(getattr(measured, name) for name in names))


def measure_cpu(
    n_threads: int,
    *,
    n_tokens: int = 1,
    n_missed: int = 2,
    n_rounds: int = 3,
    types: tuple[int, int] = PROBED_TYPES,
) -> list[CpuRates]:
    """`types` are those of gate and up, and of down."""
    devices.follow_environment()
    rounds = ffi.new("struct lh_cpu_rates[]", n_rounds)
    with with_native_errors(RuntimeError):
        if not lib.lh_measure_cpu(n_threads, n_tokens, n_missed, *types, rounds, n_rounds):
            raise RuntimeError("cannot measure the CPU")
    return [_from_struct(CpuRates, measured) for measured in rounds]


def reference_gbps(kind: int, n_tokens: int, *, fused: bool) -> float:
    """The committed rate of one thread of the reference core, on weights of this type."""
    return float(lib.lh_reference_gbps(kind, n_tokens, fused))


def measure_disk(path: StrPath) -> float:
    """GB/s, for reads of an expert's size from all over the file."""
    with with_native_errors(OSError):
        if not (gbps := lib.lh_measure_disk(os.fsencode(path))):
            raise OSError("cannot measure the disk")
    return float(gbps)


def measure_gpu(gpu: devices.Gpu, n_threads: int = 1) -> GpuRates:
    measured = ffi.new("struct lh_gpu_rates *")
    with with_native_errors(RuntimeError):
        if not lib.lh_measure_gpu(as_pointer("void", gpu.handle), n_threads, measured):
            raise RuntimeError(f"cannot measure {gpu.name}")
    return _from_struct(GpuRates, measured)

"""The machine that a plan is for. Its rates are measured once, and remembered."""

from __future__ import annotations

import dataclasses
import functools
import platform
import statistics
from dataclasses import dataclass

from llamahybrid import _hardware
from llamahybrid._costs import Rates
from llamahybrid._native import devices, rates
from llamahybrid._planning import notes

PROMPT_TOKENS = 8  # that share an expert


@dataclass(frozen=True)
class Machine:
    gpus: list[devices.Gpu]
    n_threads: int
    ram: _hardware.Ram

    @classmethod
    def here(cls, rpc_servers: str | None = None, n_threads: int | None = None) -> Machine:
        return cls(
            devices.gpus(rpc_servers), n_threads or _hardware.usable_cores(), _hardware.ram()
        )

    @property
    def identity(self) -> list[object]:
        gpus = [(gpu.name, gpu.description, gpu.total_bytes) for gpu in self.gpus]
        return [platform.node(), _hardware.cpu_name(), self.n_threads, gpus, devices.emulation()]

    @functools.cached_property
    def rates(self) -> Rates:
        known = notes.recall("rates", self.identity)
        if known.keys() == {field.name for field in dataclasses.fields(Rates)} and all(
            isinstance(value, int | float) and value >= 0 for value in known.values()
        ):
            return Rates(**known)
        return self.probe()

    def probe(self) -> Rates:
        rounds = rates.measure_cpu(self.n_threads, n_rounds=5)
        (batch,) = rates.measure_cpu(self.n_threads, n_tokens=PROMPT_TOKENS, n_missed=8, n_rounds=1)
        measured = Rates(
            max(each.read_gbps for each in rounds),
            statistics.median(each.fused_gbps for each in rounds),
            statistics.median(each.stock_gbps for each in rounds),
            batch.fused_gbps * PROMPT_TOKENS,
            **(dataclasses.asdict(rates.measure_gpu(self.gpus[0])) if self.gpus else {}),
        )
        notes.remember("rates", self.identity, dataclasses.asdict(measured))
        return measured

    def unused_gpu(self) -> str | None:
        """What to do about a GPU that the machine has and this build cannot use."""
        if self.gpus:
            return None
        vendor = _hardware.gpu_vendor()
        if "CUDA" in devices.built_backends():
            return "this build has CUDA, and finds no NVIDIA driver or GPU: running on the CPU"
        if not vendor:
            return None
        option, needs = (
            ("CUDA", "the CUDA toolkit") if vendor == "NVIDIA" else ("VULKAN", "the Vulkan SDK")
        )
        return (
            f"this build cannot use the {vendor} GPU: install {needs}, "
            f'then llamahybrid again with CMAKE_ARGS="-DGGML_{option}=ON"'
        )

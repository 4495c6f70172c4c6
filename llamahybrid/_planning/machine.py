"""The machine that a plan is for. Its rates are measured once, and remembered."""

from __future__ import annotations

import dataclasses
import functools
import os
import platform
import statistics
from dataclasses import dataclass
from pathlib import Path

from llamahybrid._formats.files import StrPath
from llamahybrid._native import backends, devices, nvidia, rates
from llamahybrid._planning import hardware
from llamahybrid._planning.costs import Rates
from llamahybrid._store import measurements

PROMPT_TOKENS = 16  # that share an expert
LEAST_TO_MEASURE = 1 << 30  # a smaller file may lie in the drive's own cache


@dataclass(frozen=True)
class Machine:
    gpus: list[devices.Gpu]
    n_threads: int
    ram: hardware.Ram
    given_disk_gbps: float | None = None

    @classmethod
    def here(cls, rpc_servers: str | None = None, n_threads: int | None = None) -> Machine:
        return cls(devices.gpus(rpc_servers), n_threads or hardware.usable_cores(), hardware.ram())

    @property
    def identity(self) -> list[object]:
        gpus = [(gpu.name, gpu.description, gpu.total_bytes) for gpu in self.gpus]
        return [platform.node(), hardware.cpu_name(), self.n_threads, gpus, devices.emulation()]

    @functools.cached_property
    def rates(self) -> Rates:
        known = measurements.recall("rates", self.identity)
        if known.keys() == {field.name for field in dataclasses.fields(Rates)} and all(
            isinstance(value, int | float) and value >= 0 for value in known.values()
        ):
            return Rates(**known)
        return self.probe()

    def disk_gbps(self, path: StrPath) -> float:
        """Of the drive that holds this file."""
        if self.given_disk_gbps:
            return self.given_disk_gbps
        drive = [platform.node(), Path(path).stat().st_dev]
        known = measurements.recall("disk", drive).get("gbps")
        if not (isinstance(known, float) and known > 0):
            known = rates.measure_disk(path)
            if Path(path).stat().st_size >= LEAST_TO_MEASURE:
                measurements.remember("disk", drive, {"gbps": known})
        return known

    def probe(self) -> Rates:
        rounds = rates.measure_cpu(self.n_threads, n_rounds=5)
        (batch,) = rates.measure_cpu(self.n_threads, n_tokens=PROMPT_TOKENS, n_missed=8, n_rounds=1)
        fused = statistics.median(each.fused_gbps for each in rounds)
        for_further_tokens = max(1 / batch.fused_gbps - 1 / fused, 0.25 / batch.fused_gbps)
        measured = Rates(
            max(each.read_gbps for each in rounds),
            fused,
            statistics.median(each.stock_gbps for each in rounds),
            (PROMPT_TOKENS - 1) / for_further_tokens,
            **(
                dataclasses.asdict(rates.measure_gpu(self.gpus[0], self.n_threads))
                if self.gpus
                else {}
            ),
        )
        measurements.remember("rates", self.identity, dataclasses.asdict(measured))
        return measured

    def unused_gpu(self) -> str | None:
        """What stands between the user and their GPU."""
        problems = backends.problems()
        if self.gpus:
            slower = "CUDA" in problems and self.gpus[0].name.startswith("Vulkan")
            return f"running on Vulkan, as {_cuda_obstacle(problems['CUDA'])}" if slower else None
        vendor = hardware.gpu_vendor()
        if "CUDA" in problems or (vendor == "NVIDIA" and not problems):
            return f"running on the CPU, as {_cuda_obstacle(problems.get('CUDA'))}"
        if problems:
            return f"running on the CPU, as Vulkan fails ({problems['VULKAN']}): install the GPU's driver"
        return vendor and (
            f"this build cannot use the {vendor} GPU: install the Vulkan SDK, "
            'then llamahybrid again with CMAKE_ARGS="-DGGML_VULKAN=ON"'
        )


def _cuda_obstacle(problem: str | None) -> str:
    """`problem` is the CUDA backend's, if there is one."""
    try:
        cards = nvidia.cards()
    except nvidia.DriverError as error:
        return f"NVIDIA's driver does not work ({error}): restart the machine, or install it again"
    if not cards:
        return "CUDA finds no NVIDIA driver: install one, or in a container pass the GPU in"
    if problem and "cublas" in problem.lower():
        return f'CUDA lacks cuBLAS ({problem}): pip install "nvidia-cublas>=13,<14"'
    if problem and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides the GPU: unset it"
    return nvidia.obstacle(cards) or (
        (f"the CUDA backend is of no use ({problem})" if problem else "this build has no CUDA")
        + f": install llamahybrid again with --force-reinstall --no-cache-dir, which builds for the {cards[0].name}"
    )

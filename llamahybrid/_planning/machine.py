"""The machine that a plan is for. Its rates are measured once, and remembered."""

from __future__ import annotations

import dataclasses
import functools
import platform
import statistics
from dataclasses import dataclass
from pathlib import Path

from llamahybrid._formats.files import StrPath
from llamahybrid._native import devices, rates
from llamahybrid._planning import hardware
from llamahybrid._planning.costs import PROMPT_TOKENS, Rates
from llamahybrid._store import measurements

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

"""Whether settings fit the machine, and if they cannot, the nearest that would."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from llamahybrid._formats.gguf_facts import ModelFacts
from llamahybrid._native import devices
from llamahybrid._planning import dry_run
from llamahybrid._planning.costs import MIB
from llamahybrid._planning.dry_run import LoadRequest, MemoryUse
from llamahybrid._planning.machine import Machine
from llamahybrid._settings.load import LoadSettings

CONTEXT_STEP, LONGEST_CONTEXT_TRIED = 256, 1 << 20
COMMIT_MARGIN = 768 * MIB  # for the driver's own memory, checkpoints and other programs
LARGER_PAGE_FILE = "a larger page file would raise that limit"


def margin(gpu: devices.Gpu) -> int:
    """For what no dry run sees: the driver's own pools, and other programs."""
    return min(max(gpu.total_bytes // 16, 256 * MIB), 768 * MIB, gpu.total_bytes // 8)


def interleaved_bytes(facts: ModelFacts, settings: LoadSettings, machine: Machine) -> int:
    """At most so many of the mapped weights are copied. See csrc/cpu/interleaved_weights.hpp."""
    copies = any(facts.expert_bytes) and not machine.gpus and not settings.ram_bytes
    return facts.dense_bytes if copies else 0


class Fitting:
    def __init__(self, request: LoadRequest, machine: Machine) -> None:
        self.request, self.machine = request, machine
        self._known: list[tuple[LoadSettings, MemoryUse]] = []

    def needs(self, settings: LoadSettings) -> MemoryUse:
        settings = settings.but(use_mmap=None, moe_pinned_mib=None)  # which change no size
        for known, found in self._known:
            if known == settings:
                return found
        self._known.append((settings, dry_run.needs(self.request, settings, self.machine.gpus)))
        return self._known[-1][1]

    def spare(self, settings: LoadSettings) -> list[int]:
        """By GPU, after its margin."""
        pairs = zip(self.machine.gpus, self.needs(settings).gpus, strict=True)
        return [gpu.free_bytes - margin(gpu) - used.total for gpu, used in pairs if used.total]

    def _private_ram(self, settings: LoadSettings) -> float:
        """What the host needs beside mapped files."""
        needs = self.needs(settings)
        host, ram_cache = needs.host, settings.ram_bytes * needs.reads_from_disk
        if settings.use_mmap is not False and not settings.lora_path:
            copied = ram_cache or interleaved_bytes(self.request.facts, settings, self.machine)
            return host.total - host.weights + min(copied, host.weights)
        experts = sum(self.request.facts.expert_bytes[: settings.n_cpu_moe or 0])
        unpinned = 0 if ram_cache or not needs.vram else max(0, experts - settings.pinned_bytes)
        return host.total - needs.table_bytes - unpinned

    def _committed(self, settings: LoadSettings) -> float:
        """Windows commits RAM or page file for VRAM too, in case it must move it out."""
        pairs = zip(self.machine.gpus, self.needs(settings).gpus, strict=True)
        return self._private_ram(settings) + sum(used.total for gpu, used in pairs if gpu.is_local)

    def spare_commit(self, settings: LoadSettings) -> float:
        """After its margin."""
        return self.machine.ram.committable - COMMIT_MARGIN - self._committed(settings)

    def least_spare(self, settings: LoadSettings) -> int:
        return int(min(min(self.spare(settings), default=0), self.spare_commit(settings)))

    def fits_with_margin(self, settings: LoadSettings) -> bool:
        return self.least_spare(settings) >= 0 and not self.shortage(settings)

    def shortage(self, settings: LoadSettings) -> str | None:
        """Why a load would fail."""
        needs = self.needs(settings)
        for gpu, used in zip(self.machine.gpus, needs.gpus, strict=True):
            if used.total > gpu.free_bytes:
                return (
                    f"it needs {used.total / MIB:,.0f} MiB on {gpu.name}, "
                    f"which has {gpu.free_bytes / MIB:,.0f} MiB free"
                )
        if (committed := self._committed(settings)) > (left := self.machine.ram.committable):
            return (
                f"it needs {committed / MIB:,.0f} MiB of RAM and VRAM, and Windows's commit limit "
                f"leaves {left / MIB:,.0f} MiB ({LARGER_PAGE_FILE})"
            )
        if (in_ram := self._private_ram(settings)) > (ram := self.machine.ram.with_swap):
            return f"it needs {in_ram / MIB:,.0f} MiB of RAM, and there are {ram / MIB:,.0f} MiB"
        return None

    def refusal(self, settings: LoadSettings) -> ValueError:
        """`settings` are the user's own, and the smallest for the rest."""
        nearest = []
        for name, values in self._smaller_values(settings):
            fits = functools.partial(self._fits_with, settings, {}, name)
            if self.request.settings.has(name) and values and fits(values[-1]):
                nearest.append(f"{name}={values[bisect.bisect_left(values, True, key=fits)]}")
        least = {"n_ctx": 4096, "moe_cache_mib": 0}
        if not nearest and self._fits_with(settings, least, "n_gpu_layers", 0):
            nearest = ["leaving the sizes out, for the planner to choose,"]
        advice = f"; {' or '.join(nearest)} would fit" if nearest else ""
        return ValueError(
            f"the model does not fit with these settings: {self.shortage(settings)}{advice}"
        )

    def _fits_with(
        self, settings: LoadSettings, changes: dict[str, Any], name: str, value: Any
    ) -> bool:
        try:
            return self.fits_with_margin(settings.but(**changes, **{name: value}))
        except ValueError:  # a cache that is too small, say
            return False

    def _smaller_values(self, settings: LoadSettings) -> Iterator[tuple[str, Sequence[Any]]]:
        """For each setting, its values from the present one to the smallest."""
        facts = self.request.facts
        if mib := settings.moe_cache_mib:
            least = math.ceil(3 * max(facts.expert_bytes) * facts.used_share / MIB)
            card = sum(gpu.free_bytes for gpu in self.machine.gpus) // MIB
            yield "moe_cache_mib", range(min(int(mib), card), least - 1, -1)
        elif n_layers := settings.n_gpu_layers:
            yield (
                "n_gpu_layers",
                range(
                    facts.n_layer + 1 if n_layers < 0 else min(n_layers, facts.n_layer + 1), -1, -1
                ),
            )
        yield "moe_ram_mib", range(int(settings.moe_ram_mib or 0), 0, -64)
        yield "moe_pinned_mib", range(int(settings.moe_pinned_mib or 0), 0, -64)
        yield "n_cpu_moe", range(settings.n_cpu_moe or 0, facts.n_layer + 1)
        longest = min(settings.n_ctx or facts.number("context_length"), LONGEST_CONTEXT_TRIED)
        yield "n_ctx", range(longest - longest % CONTEXT_STEP, 0, -CONTEXT_STEP)
        yield (
            "n_ubatch",
            [
                size
                for size in (2048, 1024, 512, 256, 128, 64, 32)
                if size < (settings.n_ubatch or 0)
            ],
        )
        yield "use_mmap", [True]

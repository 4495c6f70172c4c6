"""Planning a model beside those that the same server has loaded already."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from llamahybrid._planning.costs import MIB
from llamahybrid._planning.dry_run import LoadRequest
from llamahybrid._planning.fitting import interleaved_bytes
from llamahybrid._planning.machine import Machine
from llamahybrid._planning.plan import Planned, costs_little, plan_for_agents


class NoRoomError(Exception):
    """One of the others must be unloaded first."""


class Footprint(NamedTuple):
    """In bytes."""

    vram: dict[str, int]  # by GPU
    ram: int
    mapped: int  # the system counts this part of `ram` as available
    prompt_cache: int  # and this part, until it is used

    @classmethod
    def of(cls, planned: Planned) -> Footprint:
        memory = dict(planned.plan.memory)
        host = memory.pop("host")
        copied = interleaved_bytes(planned.planner.facts, planned.settings, planned.planner.machine)
        mapped = 0 if planned.settings.use_mmap is False else host["weights"] - copied // MIB
        vram = {name: uses["total"] * MIB for name, uses in memory.items()}
        return cls(vram, host["total"] * MIB, mapped * MIB, host.get("prompt cache", 0) * MIB)

    @property
    def size(self) -> int:
        return self.ram + sum(self.vram.values())


def _beside_and_alone(here: Machine, others: Sequence[Footprint]) -> tuple[Machine, Machine]:
    """Some drivers leave other processes out of a GPU's free memory, so their plans count too."""
    held = [sum(each.vram.get(gpu.name, 0) for each in others) for gpu in here.gpus]
    free = [min(g.free_bytes, g.total_bytes - n) for g, n in zip(here.gpus, held, strict=True)]
    ram, mapped = sum(each.ram for each in others), sum(each.mapped for each in others)
    in_use = ram - mapped - sum(each.prompt_cache for each in others)

    def with_free(vram: Sequence[int], available: int) -> Machine:
        sizes = zip(here.gpus, vram, strict=True)
        gpus = [dataclasses.replace(gpu, free_bytes=max(0, size)) for gpu, size in sizes]
        host = dataclasses.replace(here.ram, available=max(0, min(available, here.ram.total)))
        return dataclasses.replace(here, gpus=gpus, ram=host)

    return (
        with_free(free, min(here.ram.available - mapped, here.ram.total - ram)),
        with_free([*map(sum, zip(free, held, strict=True))], here.ram.available + in_use),
    )


def plan_beside(request: LoadRequest, others: Sequence[Footprint]) -> Planned:
    """A chat model must be about as fast as it would be alone. One for embeddings may use the CPU."""
    given = request.settings
    if not others:
        return plan_for_agents(request)
    beside, alone = _beside_and_alone(Machine.here(given.rpc_servers, given.n_threads), others)
    best = plan_for_agents(request, alone)  # an error here is not the others' fault
    attempts = [request]
    if given.embedding and not given.has("n_gpu_layers"):
        attempts.append(dataclasses.replace(request, settings=given.but(n_gpu_layers=0)))
    for attempt in attempts:
        with contextlib.suppress(ValueError):  # it does not fit
            planned = plan_for_agents(attempt, beside)
            if given.embedding and planned.choice.needs.host.total <= beside.ram.available:
                return planned
            if planned.settings.n_ctx == best.settings.n_ctx and costs_little(planned, best):
                return planned
    raise NoRoomError

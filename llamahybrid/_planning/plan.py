"""What a model is loaded with, and why."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from llamahybrid import _profile_store
from llamahybrid._costs import HYBRID, MIB
from llamahybrid._drafting.features import Feature
from llamahybrid._planning.dry_run import Memory, Settings
from llamahybrid._planning.planner import Choice, Planner

SHOWN = [
    "n_gpu_layers",
    "n_cpu_moe",
    "moe_cache_mib",
    "moe_cache_hybrid",
    "moe_cache_cpu_share",
    "moe_cache_upload_mib",
    "moe_cache_profile",
    "n_ctx",
    "n_batch",
    "n_ubatch",
    "n_threads",
    "n_threads_batch",
    "flash_attn",
    "op_offload",
    "use_mmap",
    "rpc_servers",
]
PLANNED_IF_NONE = {*SHOWN} - {"use_mmap"}


@dataclass(frozen=True, repr=False)
class Plan:
    placement: str
    reason: str
    settings: dict[str, Any] = field(default_factory=dict)  # arguments of Llama, given or chosen
    memory: dict[str, dict[str, int]] = field(default_factory=dict)  # MiB, by device and use
    notes: tuple[str, ...] = ()
    drafter: str | None = None
    features: dict[str, Feature] = field(default_factory=dict)

    def __repr__(self) -> str:
        rows: dict[str, object] = {"placement": f"{self.placement}: {self.reason}", **self.settings}
        for device, uses in self.memory.items():
            parts = ", ".join(
                f"{use} {mib:,}"
                for use, mib in uses.items()
                if mib and use not in ("total", "free")
            )
            rows[f"MiB on {device}"] = f"{uses['total']:,} of {uses['free']:,} free" + (
                f" ({parts})" if parts else ""
            )
        rows |= {"drafter": self.drafter or "none", **(self.features if self.drafter else {})}
        return "\n".join(
            [
                *(f"{name:21} {value}" for name, value in rows.items()),
                *(f"note: {note}" for note in self.notes),
            ]
        )


def users_own(arguments: Mapping[str, Any]) -> Settings:
    """Without the values that mean "choose for me"."""
    return {
        name: value
        for name, value in arguments.items()
        if not (
            name in PLANNED_IF_NONE
            and (value is None or (name.startswith("n_threads") and value in (0, -1)))
        )
    }


def settle(planner: Planner, choice: Choice) -> tuple[Settings, Plan]:
    """All the arguments to load with, and their description."""
    settings, machine, notes = dict(choice.settings), planner.machine, []
    profile = settings.pop("moe_cache_profile", None)
    if choice.layout.kind == HYBRID:
        settings["moe_cache_profile"] = profile is not False and os.fspath(
            _profile_store.path_of(profile, planner.facts)
        )
    elif settings.pop("moe_cache_upload_mib", None) is not None or profile:
        notes.append("there is no hybrid cache, so its profile and its upload budget are not used")
    drafter = planner.subject.drafter if settings.pop("draft", True) else None
    if planner.subject.drafter and not drafter:
        notes.append("the GPU has no room for the MTP drafter")
    if choice.needs.host.total > machine.ram.total:
        notes.append("the weights in RAM do not fit it, and will be read from disk again and again")
    if planner.given.get("n_gpu_layers") != 0 and (advice := machine.unused_gpu()):
        notes.append(advice)

    share = choice.layout.cache_bytes / max(1, sum(gpu.context for gpu in choice.needs.gpus))
    memory = {
        gpu.name: _in_mib(used, min(share, 1), gpu.free_bytes)
        for gpu, used in zip(machine.gpus, choice.needs.gpus, strict=True)
    }
    memory["host"] = _in_mib(choice.needs.host, 0, machine.ram.available)
    shown = {name: settings[name] for name in SHOWN if name in settings}
    return settings, Plan(
        choice.layout.kind,
        choice.reason,
        shown,
        memory,
        tuple(notes),
        str(drafter) if drafter else None,
    )


def _in_mib(used: Memory, cache_share: float, free: int) -> dict[str, int]:
    uses = {
        "weights": used.weights,
        "expert cache": used.context * cache_share,
        "context": used.context * (1 - cache_share),
        "compute": used.compute,
        "drafter and adapters": used.extras,
        "total": used.total,
        "free": free,
    }
    return {use: round(size / MIB) for use, size in uses.items()}

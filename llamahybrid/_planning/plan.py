"""What a model is loaded with, and why."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from llamahybrid._drafting import drafters
from llamahybrid._drafting.features import Feature
from llamahybrid._drafting.source import Source, missing_mtp
from llamahybrid._engine import loading
from llamahybrid._formats.files import StrPath
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._planning import prompt_cache
from llamahybrid._planning.costs import CACHES, HYBRID, MIB
from llamahybrid._planning.dry_run import LoadRequest, Memory
from llamahybrid._planning.fitting import LARGER_PAGE_FILE
from llamahybrid._planning.gpu_advice import unused_gpu
from llamahybrid._planning.machine import Machine
from llamahybrid._planning.planner import Choice, Planner
from llamahybrid._settings.draft_config import AUTO
from llamahybrid._settings.load import LoadSettings
from llamahybrid._store import named_profiles

STAGED_TRAFFIC = 3  # a byte that is not pinned is read, written and read again
AGENT_CONTEXT, AGENT_SPEED = 65536, 0.9


@dataclass(frozen=True, repr=False)
class Plan:
    placement: str
    reason: str
    settings: dict[str, Any] = field(default_factory=dict)  # arguments of Llama, given or chosen
    memory: dict[str, dict[str, int]] = field(default_factory=dict)  # MiB, by device and use
    notes: tuple[str, ...] = ()
    drafter: str | None = None
    features: dict[str, Feature] = field(default_factory=dict)
    mib_per_call: int = 0  # that each further call at once would take, by `n_parallel`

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
        if self.mib_per_call:
            rows["calls at once"] = (
                f"{self.settings.get('n_parallel', 1)}; each more (n_parallel) takes {self.mib_per_call:,} MiB"
            )
        rows |= {"drafter": self.drafter or "none", **(self.features if self.drafter else {})}
        return "\n".join(
            [
                *(f"{name:21} {value}" for name, value in rows.items()),
                *(f"note: {note}" for note in self.notes),
            ]
        )


@dataclass(frozen=True)
class Planned:
    plan: Plan
    settings: LoadSettings  # to load with
    drafter: Source | None
    choice: Choice
    planner: Planner

    @property
    def token_seconds(self) -> float:
        return self.planner.seconds(self.choice.layout)

    @property
    def disk_seconds(self) -> float:
        return self.planner.disk_seconds(self.choice.layout)

    @property
    def prefill_rates(self) -> loading.PrefillRates | None:
        """None leaves the engine's defaults. A remote GPU takes no part in prefill offload."""
        tiny = sum(self.planner.facts.expert_bytes) < 64 * MIB
        if self.choice.layout.kind != HYBRID or tiny or self.settings.rpc_servers:
            return None
        rates = self.planner.cost_model.expert_rates
        pinned = self.choice.layout.pinned
        staged = min(rates.link_gbps, rates.ram_gbps / STAGED_TRAFFIC)
        pcie = 1 / (pinned / rates.link_gbps + (1 - pinned) / staged)
        return loading.PrefillRates(pcie, rates.fused_gbps, rates.batch_gbps, rates.tflops)


def load_request(
    path: StrPath,
    settings: LoadSettings,
    *,
    draft_model: Any = None,
    prepare_context: Callable[[Any], None] = lambda _: None,
    other_files: Sequence[str | None] = (),
) -> LoadRequest:
    loading.check(settings)
    facts = read_facts(path)  # names a file's fault better than llama.cpp does
    config, drafter = drafters.requested(settings, draft_model, facts)
    files = list(filter(None, [settings.lora_path, *other_files]))
    return LoadRequest(
        os.fspath(path), facts, settings.but(draft=config), config, drafter, prepare_context, files
    )


def make_plan(request: LoadRequest, machine: Machine | None = None) -> Planned:
    given = request.settings
    machine = machine or Machine.here(given.rpc_servers, given.n_threads)
    choice = (planner := Planner(request, machine)).choose()
    settings, notes = choice.settings, []
    if choice.layout.kind == HYBRID and not choice.needs.cache_slots:
        raise ValueError(
            "the hybrid cache has nothing to hold: it needs layers that run on a GPU "
            "(n_gpu_layers, -ngl) with their experts in host memory (n_cpu_moe, --n-cpu-moe)"
        )
    is_hybrid, on_disk = choice.layout.kind == HYBRID, bool(choice.layout.ram_bytes)
    if not is_hybrid:
        if settings.moe_cache_upload_mib is not None or (settings.tunes_hybrid and not on_disk):
            unused = "its upload budget is" if on_disk else "its profile and its upload budget are"
            notes.append(f"there is no hybrid cache, so {unused} not used")
        settings = settings.but(moe_cache_upload_mib=None)
    if is_hybrid or on_disk:
        profile = settings.moe_cache_profile
        path = profile is not False and os.fspath(named_profiles.path_of(profile, request.facts))
        settings = settings.but(moe_cache_profile=path)
    else:
        settings = settings.but(moe_cache_profile=None)
    if given.ram_bytes and not on_disk:
        has_experts = choice.layout.host_expert_bytes(request.facts)
        cause = (
            "llama.cpp's own ops must run these experts" if has_experts else "no experts are in RAM"
        )
        notes.append(f"moe_ram_mib is not used, as {cause}")
        settings = settings.but(moe_ram_mib=None)
    if (
        choice.layout.kind in CACHES
    ):  # a size alone means one cache to Python, the other to the server
        settings = settings.but(moe_cache_hybrid=choice.layout.kind == HYBRID)
    drafter = request.drafter if settings.draft else None
    if request.drafter and not drafter:
        notes.append("the GPU has no room for the MTP drafter")
    if request.draft_config.source == AUTO and not (request.drafter or given.embedding):
        notes += filter(None, [missing_mtp(request.facts)])
    if obstacle := choice.needs.why_cache_is_idle:
        notes.append(f"the hybrid cache will stand idle with this model, as {obstacle}")
    if choice.needs.host.total > machine.ram.total:
        notes.append("the weights in RAM do not fit it, and will be read from disk again and again")
    if choice.is_short_of_commit:
        notes.append(
            f"Windows's commit limit keeps some free memory from being used; {LARGER_PAGE_FILE}"
        )
    if given.n_gpu_layers != 0 and (advice := unused_gpu(machine.gpus)):
        notes.append(advice)

    share = choice.layout.cache_bytes / max(1, sum(gpu.context for gpu in choice.needs.gpus))
    memory = {
        gpu.name: _in_mib(used, min(share, 1), gpu.free_bytes)
        for gpu, used in zip(machine.gpus, choice.needs.gpus, strict=True)
    }
    settings = settings.with_defaults(prompt_cache_mib=planner.prompt_cache_mib(choice))
    memory["host"] = _in_mib(
        choice.needs.host, 0, machine.ram.available, prompt_cache.ram_bytes(settings, choice.needs)
    )
    reason = choice.reason
    if on_disk:
        experts_mib = choice.layout.host_expert_bytes(request.facts) // MIB
        reason += f"; {experts_mib:,} MiB of experts are read from disk, through {settings.moe_ram_mib:,g} MiB of RAM"
    if (table := request.facts.table).size:
        rows = f"{table.rows_per_token} row{'s' * (table.rows_per_token > 1)}"
        reason += f"; a table of {table.size / MIB:,.0f} MiB stays in the file, as a token reads only {rows} of it"
    plan = Plan(
        choice.layout.kind,
        reason,
        settings.arguments(),
        memory,
        tuple(notes),
        str(drafter) if drafter else None,
        mib_per_call=math.ceil(choice.needs.sequence_bytes / MIB),
    )
    return Planned(plan, settings, drafter, choice, planner)


def plan_for_agents(request: LoadRequest, machine: Machine | None = None) -> Planned:
    """With a context that a coding agent can work in, or half of it, where that costs little."""
    usual, given = make_plan(request, machine), request.settings
    trained, machine = request.facts.number("context_length"), usual.planner.machine
    for n_ctx in sorted({min(size, trained) for size in (AGENT_CONTEXT, AGENT_CONTEXT // 2)})[::-1]:
        if given.has("n_ctx") or given.embedding or n_ctx <= (usual.settings.n_ctx or 0):
            break
        with contextlib.suppress(ValueError):  # it does not fit
            asked = dataclasses.replace(request, settings=given.but(n_ctx=n_ctx))
            if costs_little(longer := make_plan(asked, machine), usual):
                return longer
    return usual


def costs_little(other: Planned, usual: Planned) -> bool:
    fits = other.choice.needs.host.total <= other.planner.machine.ram.available
    # A layer that leaves the GPU costs a prompt far more than the prediction for a token shows.
    loses_layers = other.choice.layout.n_cpu_layers > usual.choice.layout.n_cpu_layers
    if not fits or loses_layers or other.plan.notes != usual.plan.notes:
        return False
    same = other.choice.layout == usual.choice.layout  # which spares measuring the machine
    return same or usual.token_seconds / other.token_seconds > AGENT_SPEED


def _in_mib(used: Memory, cache_share: float, free: int, prompts: int = 0) -> dict[str, int]:
    uses = {
        "weights": used.weights,
        "expert cache": used.context * cache_share,
        "context": used.context * (1 - cache_share),
        "compute": used.compute,
        "drafter and adapters": used.extras,
        **({"prompt cache": prompts} if prompts else {}),
        "total": used.total + prompts,
        "free": free,
    }
    return {use: round(size / MIB) for use, size in uses.items()}

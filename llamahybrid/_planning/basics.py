"""The settings that come before the experts' place: context, batch, threads, the drafter."""

from __future__ import annotations

from collections.abc import Iterator

from llamahybrid._draft_config import AUTO
from llamahybrid._gguf import ModelFacts
from llamahybrid._planning.dry_run import Settings, Subject
from llamahybrid._planning.machine import Machine
from llamahybrid._tensors import Type

CONTEXTS, LEAST_CONTEXT = (32768, 16384, 8192), 4096
CONTEXT_SHARE_OF_VRAM, CONTEXT_SHARE_OF_RAM = 0.06, 0.02
USUAL_BATCH, SMALL_BATCHES, LARGE_BATCHES = 512, (256, 128), (2048, 1024)
PLAIN_KV_TYPES = (None, Type.F32, Type.F16, Type.BF16)


def _useful_context(facts: ModelFacts, bytes_allowed: float) -> int:
    n_attending = sum(name.endswith(".attn_output.weight") for name in facts.tensors)
    per_token = 2 * n_attending * sum(facts.kv_widths or [facts.width // 4])
    return next((size for size in CONTEXTS if size * per_token <= bytes_allowed), LEAST_CONTEXT)


def usual(subject: Subject, given: Settings, machine: Machine) -> Settings:
    on_gpu = bool(machine.gpus) and given.get("n_gpu_layers") != 0
    vram = sum(gpu.free_bytes for gpu in machine.gpus)
    allowed = vram * CONTEXT_SHARE_OF_VRAM if on_gpu else machine.ram.total * CONTEXT_SHARE_OF_RAM
    trained = subject.facts.number("context_length") or LEAST_CONTEXT
    settings: Settings = {
        "n_gpu_layers": -1 if on_gpu else 0,
        "n_ctx": min(_useful_context(subject.facts, allowed), trained),
        "n_batch": max(USUAL_BATCH, given.get("n_ubatch", 0)),
        "n_ubatch": USUAL_BATCH,
        "n_threads": machine.n_threads,
        "n_threads_batch": machine.n_threads,
    }
    if (quantised := given.get("type_v") not in PLAIN_KV_TYPES) or not on_gpu:
        settings["flash_attn"] = quantised  # otherwise the dry run asks the devices
    return settings | given


def retreats(subject: Subject, given: Settings, settings: Settings) -> Iterator[Settings]:
    """Ever more frugal settings, for a card that the usual ones do not fit."""
    n_layer = subject.facts.n_layer
    steps: list[tuple[str, object]] = [("n_ubatch", size) for size in SMALL_BATCHES]
    steps.insert(1, ("n_ctx", min(settings["n_ctx"], CONTEXTS[-1])))
    steps.append(("n_ctx", min(settings["n_ctx"], LEAST_CONTEXT)))
    for name, value in steps:
        if name not in given and settings[name] != value:
            yield (settings := settings | {name: value})
    if subject.drafter and subject.drafter.kind == "mtp" and not subject.drafter.path:
        if "n_cpu_moe" not in given and settings.get("n_cpu_moe"):
            yield (settings := settings | {"n_cpu_moe": n_layer + 1})  # the MTP block's experts too
        if subject.draft_config.source == AUTO:
            yield settings | {"draft": None}

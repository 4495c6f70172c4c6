"""The settings that come before the experts' place: context, batch, threads, the drafter."""

from __future__ import annotations

from collections.abc import Iterator

from llamahybrid._formats.gguf_facts import ModelFacts
from llamahybrid._formats.tensor_data import Type
from llamahybrid._planning.dry_run import LoadRequest
from llamahybrid._planning.hardware import usable_cores
from llamahybrid._planning.machine import Machine
from llamahybrid._settings.draft_config import AUTO
from llamahybrid._settings.load import LoadSettings

CONTEXTS, LEAST_CONTEXT = (262144, 131072, 65536, 32768, 16384, 8192), 4096
CONTEXT_SHARE_OF_VRAM, CONTEXT_SHARE_OF_RAM = 0.06, 0.02
USUAL_BATCH, SMALL_BATCHES, LARGE_BATCHES = 512, (256, 128), (4096, 2048, 1024)
# For passes. With so many tokens the GPU has more to do than PCIe. A CPU would hold later calls up for longer.
PASS_BATCH, PASS_BATCH_ON_CPU = 8192, 4096
ENCODER_CONTEXTS, NON_CAUSAL = (8192, 2048, 512), 1
PLAIN_KV_TYPES = (None, Type.F32, Type.F16, Type.BF16)


def _useful_context(facts: ModelFacts, bytes_allowed: float) -> int:
    n_attending = sum(name.endswith(".attn_output.weight") for name in facts.tensors)
    per_token = 2 * n_attending * sum(facts.kv_widths or [facts.width // 4])
    return next((size for size in CONTEXTS if size * per_token <= bytes_allowed), LEAST_CONTEXT)


def _is_encoder(request: LoadRequest) -> bool:
    """It attends both ways, so a text must go through it in one batch."""
    facts, attention = request.facts, request.settings.attention_type
    causal = facts.metadata.get(f"{facts.architecture}.attention.causal", True)
    return attention == NON_CAUSAL or (attention < 0 and not causal)


def _in_one_batch(settings: LoadSettings, n_ctx: int) -> LoadSettings:
    return settings.but(n_ctx=n_ctx, n_batch=n_ctx, n_ubatch=n_ctx)


def filled_in(request: LoadRequest, machine: Machine) -> LoadSettings:
    given = request.settings
    on_gpu = bool(machine.gpus) and given.n_gpu_layers != 0
    vram = sum(gpu.free_bytes for gpu in machine.gpus)
    allowed = vram * CONTEXT_SHARE_OF_VRAM if on_gpu else machine.ram.total * CONTEXT_SHARE_OF_RAM
    trained = request.facts.number("context_length") or LEAST_CONTEXT
    quantised = given.type_v not in PLAIN_KV_TYPES
    # With other types, llama.cpp's flash attention on the CPU is slow, or rounds the cache to F16.
    flash_on_cpu = {given.type_k, given.type_v} <= {None, Type.F16}
    if _is_encoder(request):
        n_ctx = min(trained, ENCODER_CONTEXTS[0]) if given.n_ctx is None else given.n_ctx or trained
        given = _in_one_batch(given, n_ctx)
    return given.with_defaults(
        n_gpu_layers=-1 if on_gpu else 0,
        n_ctx=min(_useful_context(request.facts, allowed), trained),
        n_batch=max(USUAL_BATCH, given.n_ubatch or 0),
        n_ubatch=USUAL_BATCH,
        n_threads=machine.n_threads,
        n_threads_batch=machine.n_threads,
        use_mmap=False if given.ram_bytes or (on_gpu and given.moe_pinned_mib) else None,
        flash_attn=quantised or (None if on_gpu else flash_on_cpu),  # the dry run asks the devices
    )


def for_hand_placement(given: LoadSettings) -> LoadSettings:
    """Nothing is planned then, but the cores and a budget for experts mean what they always do."""
    has_budget = given.ram_bytes or given.has("moe_pinned_mib")
    return given.with_defaults(
        n_threads=usable_cores(),
        use_mmap=False if has_budget else None,
        moe_cache_hybrid=given.hybrid or None,
    )


def smaller_settings(request: LoadRequest, settings: LoadSettings) -> Iterator[LoadSettings]:
    """These settings, then ever smaller ones, for a card that the usual ones do not fit."""
    yield settings
    given, n_layer, n_ctx = request.settings, request.facts.n_layer, settings.n_ctx or 0
    if _is_encoder(request):
        sizes = () if given.has("n_ctx") else ENCODER_CONTEXTS
        yield from (_in_one_batch(settings, size) for size in sizes if size < n_ctx)
        return
    steps: list[tuple[str, object]] = [("n_ubatch", size) for size in SMALL_BATCHES]
    steps.insert(1, ("n_ctx", min(n_ctx, CONTEXTS[-1])))
    steps.append(("n_ctx", min(n_ctx, LEAST_CONTEXT)))
    for name, value in steps:
        if not given.has(name) and getattr(settings, name) != value:
            yield (settings := settings.but(**{name: value}))
    if request.drafter and request.drafter.kind == "mtp" and not request.drafter.path:
        if given.n_cpu_moe is None and settings.n_cpu_moe:
            yield (settings := settings.but(n_cpu_moe=n_layer + 1))  # the MTP block's experts too
        if request.draft_config.source == AUTO:
            yield settings.but(draft=None)

"""Predicts a placement's speed from the model's sizes and the machine's rates."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist

from llamahybrid._formats.gguf_facts import ModelFacts
from llamahybrid._native.rates import PROBED_TYPES, reference_gbps

GIGA, MICRO, MIB = 1e9, 1e-6, 1 << 20
CPU, PARTLY_GPU, ALL_GPU, SPLIT = "cpu", "partly-on-gpu", "all-on-gpu", "layer-split"
UPLOAD_CACHE, CPU_SHARE, HYBRID = "upload-cache", "cpu-share", "hybrid"
CACHES = (UPLOAD_CACHE, CPU_SHARE, HYBRID)
# These are fitted to the emulated machines.
KERNELS_PER_TENSOR, EXPERT_KERNELS, STATE_PASSES = 2.4, 5, 9
SYNCS = {SPLIT: 1.4, UPLOAD_CACHE: 0.8, CPU_SHARE: 1.9, HYBRID: 0.9}  # times a bare CPU-GPU sync
TOKEN_ROUND_TRIPS = 4
SAMPLING_SECONDS = 3e-9  # for each token of the vocabulary
PROMPT_TOKENS = 16  # that share an expert, when `batch_gbps` is measured
SLOW_DISK_SHARE = 0.2  # of a token's time, from which a smaller quant is advised


@dataclass(frozen=True)
class Rates:
    """The names are those of the flags, the JSON reports and the stored measurements."""

    ram_gbps: float
    fused_gbps: float  # our op on experts
    stock_gbps: float  # llama.cpp's ops on them
    batch_gbps: float  # our op, for each further token that uses an expert
    link_gbps: float = math.inf  # PCIe
    pageable_gbps: float = math.inf
    vram_gbps: float = math.inf
    tflops: float = math.inf
    kernel_us: float = 0
    round_trip_us: float = 0
    copy_us: float = 0
    launch_us: float = 0
    hand_over_us: float = 0  # a CPU-GPU sync

    @property
    def experts_gbps(self) -> float:
        """Without a cache. The emulated machines credit llama.cpp's ops with more than the RAM gives."""
        return max(self.fused_gbps, self.stock_gbps)


@dataclass(frozen=True)
class Layout:
    kind: str
    n_host_layers: int = 0  # from the first: those whose experts are in RAM
    cache_bytes: int = 0
    n_cpu_layers: int = 0  # those that run on the CPU altogether
    pinned: float = 0  # the share of the experts in RAM
    ram_bytes: int = 0  # for experts, if the rest stay on disk

    def host_expert_bytes(self, facts: ModelFacts) -> int:
        return sum(facts.expert_bytes[: max(self.n_host_layers, self.n_cpu_layers)])


def _reference_seconds(sizes: Mapping[int, int], n_tokens: int, *, fused: bool = True) -> float:
    """For a GB of weights that has this mix of types."""
    seconds = (size / reference_gbps(kind, n_tokens, fused=fused) for kind, size in sizes.items())
    return sum(seconds) / sum(sizes.values())


def hit_rate(facts: ModelFacts, resident: float) -> float:
    """Popularity is about log-normal, and the more skewed the fewer experts a token uses.

    The line is fitted to Granite 3.1, Qwen3-30B-A3B and Qwen3.6-35B-A3B at 17% resident.
    """
    if not 0 < resident < 1 or facts.used_share >= 0.5:
        return min(resident, 1)
    normal = NormalDist()
    skew = 0.2 + 0.71 * normal.inv_cdf(1 - facts.used_share)
    return normal.cdf(normal.inv_cdf(resident) + skew)


def expected_hits(facts: ModelFacts, layout: Layout) -> float:
    """Of the layers whose experts are in RAM."""
    in_ram = sum(facts.expert_bytes[: layout.n_host_layers])
    return hit_rate(facts, layout.cache_bytes / in_ram) if in_ram else 0


def disk_bytes(facts: ModelFacts, layout: Layout) -> float:
    """For a token. VRAM and RAM hold different experts."""
    if not (layout.ram_bytes and (experts := layout.host_expert_bytes(facts))):
        return 0
    hits = hit_rate(facts, (layout.ram_bytes + layout.cache_bytes) / experts)
    return experts * facts.used_share * (1 - hits)


def _on_gpu(expert_bytes: float, rates: Rates) -> float:
    return expert_bytes / GIGA / rates.vram_gbps + EXPERT_KERNELS * rates.kernel_us * MICRO


def _from_ram(used: float, n_used: int, hits: float, rates: Rates, layout: Layout) -> float:
    waiting = SYNCS.get(layout.kind, SYNCS[SPLIT]) * rates.hand_over_us * MICRO
    if layout.kind == HYBRID:  # the slower side sets the time, and that varies with the misses
        a_miss = used / n_used / GIGA / rates.fused_gbps
        chances = (
            math.comb(n_used, n) * (1 - hits) ** n * hits ** (n_used - n) for n in range(n_used + 1)
        )
        return sum(
            chance * max(_on_gpu(used, rates), waiting + n * a_miss)
            for n, chance in enumerate(chances)
        )
    gbps = rates.stock_gbps if layout.kind == CPU_SHARE else rates.experts_gbps
    if layout.kind == UPLOAD_CACHE:
        gbps = 1 / (layout.pinned / rates.link_gbps + (1 - layout.pinned) / rates.pageable_gbps)
    return (
        waiting + used * (1 - hits) / GIGA / gbps + _on_gpu(used, rates) * (layout.kind in CACHES)
    )


@dataclass(frozen=True)
class CostModel:
    """Of one model on one machine."""

    facts: ModelFacts
    rates: Rates

    @functools.cached_property
    def expert_rates(self) -> Rates:
        """The CPU is measured on one pair of types. Those that unpack more slowly are bound by its cores."""
        facts, rates = self.facts, self.rates
        if not (types := facts.expert_types):
            return rates
        probed: dict[int, int] = dict(zip(PROBED_TYPES, (2, 1), strict=True))
        in_a_batch = 1 / rates.fused_gbps + (PROMPT_TOKENS - 1) / rates.batch_gbps
        n_reference_cores = _reference_seconds(probed, PROMPT_TOKENS) / in_a_batch

        def for_one_token(measured: float, *, fused: bool) -> float:
            cores = max(n_reference_cores, measured * _reference_seconds(probed, 1, fused=fused))
            return min(measured, cores / _reference_seconds(types, 1, fused=fused))

        slowdown = _reference_seconds(types, PROMPT_TOKENS) / _reference_seconds(
            probed, PROMPT_TOKENS
        )
        return replace(
            rates,
            fused_gbps=for_one_token(rates.fused_gbps, fused=True),
            stock_gbps=for_one_token(rates.stock_gbps, fused=False),
            batch_gbps=rates.batch_gbps / slowdown,
        )

    def token_seconds(self, layout: Layout) -> float:
        """Early in a conversation, and without a drafter."""
        facts, rates = self.facts, self.rates
        vram, stock = rates.vram_gbps * GIGA, rates.stock_gbps * GIGA
        on_cpu = min(1, layout.n_cpu_layers / max(1, facts.n_layer))
        head = facts.head.size if facts.head else 0
        blocks = facts.dense_bytes - head
        kernels = KERNELS_PER_TENSOR * facts.n_block_tensors - EXPERT_KERNELS * sum(
            map(bool, facts.expert_bytes)
        )
        on_gpu = (
            blocks + STATE_PASSES * facts.state_bytes
        ) / vram + kernels * rates.kernel_us * MICRO
        seconds = on_cpu * blocks / stock + (1 - on_cpu) * on_gpu
        seconds += (
            head / (stock if layout.kind == CPU else vram)
            + TOKEN_ROUND_TRIPS * rates.round_trip_us * MICRO
            + SAMPLING_SECONDS * facts.n_vocab
        )
        hits, rates = expected_hits(facts, layout), self.expert_rates
        for layer, all_bytes in enumerate(facts.expert_bytes):
            used = all_bytes * facts.used_share
            if layer < layout.n_cpu_layers or not used:
                seconds += used / GIGA / rates.experts_gbps
            elif layer >= layout.n_host_layers:
                seconds += _on_gpu(used, rates)
            else:
                seconds += _from_ram(used, facts.number("expert_used_count"), hits, rates, layout)
        return seconds

    def upload_mib(self, layout: Layout, most: int) -> int:
        """An upload that outlasts its token holds the next one up."""
        in_a_token = self.rates.link_gbps * GIGA * self.token_seconds(layout) / MIB
        return max(1, int(min(most, in_a_token / 2)))

"""The expert cache's counters."""

from __future__ import annotations

from dataclasses import dataclass

from llamahybrid._native import as_pointer, ffi, lib


@dataclass(frozen=True)
class _Counts:
    hits: int
    misses: int

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


@dataclass(frozen=True)
class LayerStats(_Counts):
    resident: int


@dataclass(frozen=True)
class CacheStats(_Counts):
    """Totals since the model was loaded. A hit or a miss is one token's use of one expert."""

    uploaded_bytes: int
    slots: int
    device_bytes: int
    layers: tuple[LayerStats, ...]  # of the hybrid cache alone
    disk_reads: int = 0  # experts that were needed, and were in neither VRAM nor RAM
    disk_bytes: int = 0  # with what was read ahead
    ram_bytes: int = 0  # for experts, if the rest are on disk

    def __str__(self) -> str:
        on_gpu = (
            f"{self.hit_rate:.0%} hits of {self.hits + self.misses:,} uses, "
            f"{self.slots:,} slots in {self.device_bytes >> 20:,} MiB of VRAM, "
            f"{self.uploaded_bytes >> 20:,} MiB uploaded"
        )
        on_disk = (
            f"{self.ram_bytes >> 20:,} MiB of RAM, {self.disk_reads:,} misses, "
            f"{self.disk_bytes >> 20:,} MiB from disk"
        )
        parts = [on_gpu] * bool(self.slots) + [on_disk] * bool(self.ram_bytes)
        return "; ".join(parts) or "no cache"


def cache_stats(ctx: int) -> CacheStats:
    context = as_pointer("struct llama_context", ctx)
    layers: list[LayerStats] = []
    layer = ffi.new("struct lh_layer_totals *")
    while lib.lh_get_layer_totals(context, len(layers), layer):
        layers.append(LayerStats(layer.hits, layer.misses, layer.resident))
    total = lib.lh_get_cache_totals(context)
    return CacheStats(
        total.hits,
        total.misses,
        total.uploaded_bytes,
        total.slots,
        total.device_bytes,
        tuple(layers),
        total.disk_reads,
        total.disk_bytes,
        total.ram_bytes,
    )

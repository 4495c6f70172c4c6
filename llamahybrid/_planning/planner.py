"""Finds the fastest placement that fits, within what the user has set."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llamahybrid._planning import costs, defaults, disk_tier, pinning, prompt_cache
from llamahybrid._planning.costs import (
    ALL_GPU,
    CACHES,
    CPU,
    CPU_SHARE,
    HYBRID,
    MIB,
    PARTLY_GPU,
    SPLIT,
    UPLOAD_CACHE,
    Layout,
)
from llamahybrid._planning.dry_run import LoadRequest, Memory, MemoryUse
from llamahybrid._planning.fitting import COMMIT_MARGIN, Fitting
from llamahybrid._planning.machine import Machine
from llamahybrid._settings.load import DEFAULT_UPLOAD_MIB, LoadSettings
from llamahybrid._store import measurements

LEAST_CACHED_TOKENS = 4  # a cache must hold this many times the experts of one layer's token
LARGE_BATCH_SHARE = 0.04  # of the cache, that a larger batch may take
PASS_SHARE_OF_RAM = 0.25  # of the RAM for experts, that a pass without a GPU may take
TUNED_WITH = (
    "n_ctx",
    "n_gpu_layers",
    "n_cpu_moe",
    "moe_cache_mib",
    "moe_cache_hybrid",
    "moe_cache_cpu_share",
)


@dataclass(frozen=True)
class Choice:
    layout: Layout
    settings: LoadSettings
    needs: MemoryUse
    reason: str
    is_from_options: bool = False
    is_short_of_commit: bool = False  # so it leaves VRAM or RAM unused


class Planner:
    def __init__(self, request: LoadRequest, machine: Machine) -> None:
        self.request, self.machine = request, machine
        self.given, self.facts = request.settings, request.facts
        self._fitting = Fitting(request, machine)
        self._usual = defaults.filled_in(request, machine)
        n_layers = self._usual.n_gpu_layers or 0
        self._all_layers_on_gpu = n_layers < 0 or n_layers > self.facts.n_layer
        self._on_gpu = bool(machine.gpus and n_layers)
        self._cache_would_idle = False

    @property
    def tuning_key(self) -> object:
        sizes = [self.facts.dense_bytes, self.facts.expert_bytes, self.facts.identity]
        return [
            self.machine.identity,
            sizes,
            {name: getattr(self.given, name) for name in TUNED_WITH},
        ]

    def choose(self) -> Choice:
        return self.with_host_memory(self._choose_placement())

    def _choose_placement(self) -> Choice:
        asked, facts = self.given, self.facts
        if asked.wants_cache and not any(facts.expert_bytes):
            raise ValueError(
                "an expert cache needs a mixture-of-experts model, and this one is dense"
            )
        if asked.wants_cache and not self._on_gpu:
            lack = "n_gpu_layers is 0" if self.machine.gpus else "none was found"
            raise ValueError(f"an expert cache needs a GPU, and {lack}")
        if not self._on_gpu:
            return self._shrunk_to_fit(
                self._usual,
                "as given" if self.machine.gpus else "there is no GPU that this build can use",
            )
        if asked.cache_bytes:
            settings = self._usual.with_defaults(n_cpu_moe=facts.n_layer)
            return self._with_large_batch(self._shrunk_to_fit(settings, "as given"))
        named_split = asked.n_cpu_moe is not None
        if named_split and not (asked.wants_cache or asked.tunes_hybrid):
            return self._shrunk_to_fit(self._usual, "as given")
        could_fit = sum(facts.expert_bytes) < sum(gpu.free_bytes for gpu in self.machine.gpus)
        if (
            not (asked.wants_cache or named_split)
            and could_fit
            and self._fitting.fits_with_margin(self._usual)
        ):
            return self._choice(self._usual, "it fits")
        if not any(facts.expert_bytes):
            return self._shrunk_to_fit(self._usual, "it fits, with less to spare")
        if not self._fitting.fits_with_margin(self._base) or not (options := self.options()):
            if asked.wants_cache:
                raise ValueError(
                    "there is no room for an expert cache: the rest of the model leaves none on the GPU"
                )
            return self._without_experts()
        choice = self._tuned(options) or self.fitted(options[0], "the fastest by prediction")
        if (obstacle := choice.needs.why_cache_is_idle) and not asked.wants_cache:
            self._cache_would_idle = True
            choice = self.fitted(self.options()[0], f"no cache can serve this model, as {obstacle}")
        return dataclasses.replace(self._with_large_batch(choice), is_from_options=True)

    def with_host_memory(self, choice: Choice) -> Choice:
        """Settles where the experts that the GPU leaves are: on disk, pinned or mapped."""
        layout, ram = choice.layout, self.machine.ram
        experts = layout.host_expert_bytes(self.facts)
        others = disk_tier.beside_experts(choice.needs.host, experts)
        spare_commit = self._fitting.spare_commit(choice.settings)
        size = disk_tier.ram_bytes(self.request, ram, others, experts, spare_commit)
        is_sized = layout.kind == ALL_GPU or self.given.cache_bytes or self.given.has("n_cpu_moe")
        unused_vram = 0 if is_sized else sum(self._fitting.spare(choice.settings))
        wanted = disk_tier.ram_bytes(self.request, ram, others, experts)
        short = size < wanted or spare_commit < unused_vram
        if size and not self.given.ram_bytes and layout.kind not in (UPLOAD_CACHE, CPU_SHARE):
            settled = self._with_disk_tier(choice, size)
        else:
            settled = self._with_pinning(choice, others, spare_commit)
        if settled.layout.kind == CPU and settled.layout.ram_bytes:
            settled = self._with_passes_from_disk(settled)
        return dataclasses.replace(
            settled, is_from_options=choice.is_from_options, is_short_of_commit=short
        )

    def prompt_cache_mib(self, choice: Choice) -> int:
        in_ram = self.machine.ram.available - choice.needs.host.total
        spare = min(in_ram, self._fitting.spare_commit(choice.settings) + COMMIT_MARGIN)
        return prompt_cache.budget_mib(choice.settings, choice.needs, spare)

    def _with_disk_tier(self, choice: Choice, size: int) -> Choice:
        # Mapped, the other weights would compete with the experts for the RAM.
        settings = choice.settings.but(moe_ram_mib=size // MIB, use_mmap=bool(self.given.use_mmap))
        if choice.needs.runs_in_passes:  # which then make do with less RAM
            spared = choice.needs.host.compute - self._fitting.needs(settings).host.compute
            settings = settings.but(moe_ram_mib=(size + spared) // MIB)
        tiered = self._choice(settings, choice.reason)
        return tiered if tiered.needs.reads_from_disk else choice

    def _with_pinning(self, choice: Choice, others: Memory, spare_commit: float) -> Choice:
        kind, sizes = choice.layout.kind, self.facts.expert_bytes[: choice.layout.n_host_layers]
        uploads = kind == HYBRID or (kind == UPLOAD_CACHE and not self.given.cache_bytes)
        if not (uploads and self._plans_pinning):
            return choice
        most, cause = pinning.limit(self.machine.ram, others, sum(sizes), spare_commit)
        settings, pinned = choice.settings, pinning.layers_within(sizes, most)
        if sum(pinned) == sum(sizes):
            return self._choice(settings.but(use_mmap=False), choice.reason)
        if any(pinned):
            settings = settings.but(use_mmap=False, moe_pinned_mib=math.ceil(sum(pinned) / MIB))
        count = f"{sum(map(bool, pinned))} of {sum(map(bool, sizes))} layers"
        outcome = f"so the experts of {count} are pinned, and the others slow prompts"
        return self._choice(settings, f"{choice.reason}; {cause}, {outcome}")

    @property
    def _plans_pinning(self) -> bool:
        given = self.given
        settled = given.has("use_mmap") or given.has("moe_pinned_mib") or given.ram_bytes
        return not (settled or given.rpc_servers)

    @functools.cached_property
    def _host_with_full_gpu(self) -> tuple[Memory, float]:
        """What it holds beside the experts, and its spare commit."""
        host, spare_commit = self._fitting.needs(self._base).host, self._fitting.spare_commit
        others = disk_tier.beside_experts(host, sum(self.facts.expert_bytes))
        return others, spare_commit(self._base) - max(0, self.room)

    def _ram_for(self, n_host_layers: int) -> int:
        others, spare_commit = self._host_with_full_gpu
        experts = sum(self.facts.expert_bytes[:n_host_layers])
        return disk_tier.ram_bytes(self.request, self.machine.ram, others, experts, spare_commit)

    def _pinned_share(self, n_host_layers: int) -> float:
        sizes = self.facts.expert_bytes[:n_host_layers]
        if not self._plans_pinning:
            return 0 if self.given.ram_bytes else pinning.share_with(self._usual, sizes)
        others, spare_commit = self._host_with_full_gpu
        most, _ = pinning.limit(self.machine.ram, others, sum(sizes), spare_commit)
        return pinning.share_within(sizes, most)

    def can_pin(self, n_host_layers: int) -> bool:
        """All their experts."""
        return self._pinned_share(n_host_layers) == 1

    def _without_experts(self) -> Choice:
        return self._shrunk_to_fit(
            self._base.but(**self.given.arguments()), "there is no room for any experts"
        )

    def _shrunk_to_fit(self, settings: LoadSettings, reason: str) -> Choice:
        """The placement is settled, so only the other sizes can give way."""
        *_, smallest = ladder = list(defaults.smaller_settings(self.request, settings))
        if found := next(filter(self._fitting.fits_with_margin, ladder), None):
            return self._choice(found, reason)
        if self._on_gpu and self.given.n_gpu_layers is None and not self.given.wants_cache:
            fewer = [smallest.but(n_gpu_layers=n) for n in range(self.facts.n_layer, -1, -1)]
            at = bisect.bisect_left(fewer, True, key=self._fitting.fits_with_margin)
            if at < len(fewer):
                return self._choice(fewer[at], "the GPU has room for no more layers")
        if self._fitting.shortage(smallest):
            raise self._fitting.refusal(smallest)
        return self._choice(smallest, f"{reason}; it leaves little VRAM to spare")

    @functools.cached_property
    def _base(self) -> LoadSettings:
        """With all the experts in RAM, and no cache yet."""
        uncached = {name: None for name in self.given.arguments() if name.startswith("moe_cache")}
        settings = self._usual.but(**uncached, n_cpu_moe=self.facts.n_layer)
        ladder = list(defaults.smaller_settings(self.request, settings))
        return next(filter(self._fitting.fits_with_margin, ladder), ladder[-1])

    def _with_pass_batch(self, settings: LoadSettings, size: int) -> LoadSettings | None:
        """None if such a batch would not run layer by layer."""
        if not self.given.n_batch:
            size = min(size, settings.n_ctx or size)
            settings = settings.but(n_batch=max(size, settings.n_batch or 0))
        return settings if self._fitting.needs(settings).runs_in_passes else None

    def _with_passes(self, choice: Choice) -> Choice | None:
        """A pass borrows its buffers from the cache, which so gets the VRAM that they would keep."""
        fitting, layout = self._fitting, choice.layout
        if not (settings := self._with_pass_batch(choice.settings, defaults.PASS_BATCH)):
            return None
        candidates = [settings]
        if not self.given.cache_bytes:
            useful = max(0, layout.host_expert_bytes(self.facts) - layout.cache_bytes)
            # The cache's size is rounded down to whole slots, and that may round otherwise now.
            slots = sum(set(self.facts.expert_bytes)) // self.facts.number("expert_count")
            more = min(fitting.least_spare(settings) - slots, useful)
            if more >= -layout.cache_bytes * LARGE_BATCH_SHARE:
                candidates.insert(0, settings.but(moe_cache_mib=(layout.cache_bytes + more) // MIB))
        least = min(0, fitting.least_spare(choice.settings))
        for each in candidates:
            fits = fitting.least_spare(each) >= least and not fitting.shortage(each)
            if fits and fitting.needs(each).runs_in_passes:
                return self._choice(each, choice.reason)
        return None

    def _with_passes_from_disk(self, choice: Choice) -> Choice:
        """Their buffers come out of the RAM for experts, unless the user has sized that."""
        if not (settings := self._with_pass_batch(choice.settings, defaults.PASS_BATCH_ON_CPU)):
            return choice
        if not self.given.ram_bytes:
            taken = self._fitting.needs(settings).host.compute - choice.needs.host.compute
            if taken > settings.ram_bytes * PASS_SHARE_OF_RAM:
                return choice
            settings = settings.but(moe_ram_mib=(settings.ram_bytes - taken) // MIB)
        return choice if self._fitting.shortage(settings) else self._choice(settings, choice.reason)

    def _with_large_batch(self, choice: Choice) -> Choice:
        """Fewer batches send a prompt's experts fewer times."""
        in_passes = self._with_passes(choice) if choice.layout.kind == HYBRID else None
        return in_passes or self._with_large_ubatch(choice)

    def _with_large_ubatch(self, choice: Choice) -> Choice:
        """Its VRAM comes out of the cache for good."""
        settings, given = choice.settings, self.given
        if given.n_batch or given.n_ubatch or settings.n_ubatch != defaults.USUAL_BATCH:
            return choice
        for size in (size for size in defaults.LARGE_BATCHES if size <= (settings.n_ctx or 0)):
            larger = settings.but(n_batch=size, n_ubatch=size)
            if (short_mib := -(self._fitting.least_spare(larger) // MIB)) > 0:
                cache_mib = 0 if given.cache_bytes else settings.cache_bytes // MIB
                if short_mib > cache_mib * LARGE_BATCH_SHARE:
                    continue
                larger = larger.but(moe_cache_mib=cache_mib - short_mib)
            if self._fitting.fits_with_margin(larger):
                return self._choice(larger, choice.reason)
        return choice

    @property
    def room(self) -> int:
        """For experts."""
        return int(
            min(sum(self._fitting.spare(self._base)), self._fitting.spare_commit(self._base))
        )

    def options(self) -> list[Layout]:
        """The best layout of each kind that the settings allow, fastest first."""
        if not (
            self._on_gpu
            and any(self.facts.expert_bytes)
            and self._fitting.fits_with_margin(self._base)
        ):
            return []
        return sorted(
            filter(None, (self._best(kind, self.room) for kind in self._kinds())), key=self.seconds
        )

    @functools.cached_property
    def cost_model(self) -> costs.CostModel:
        return costs.CostModel(self.facts, self.machine.rates)

    def seconds(self, layout: Layout) -> float:
        in_memory = self.cost_model.token_seconds(layout)
        return in_memory + self.disk_seconds(layout)

    def disk_seconds(self, layout: Layout) -> float:
        size = costs.disk_bytes(self.facts, layout)
        return size and size / costs.GIGA / self.machine.disk_gbps(self.request.path)

    def _kinds(self) -> list[str]:
        asked = self.given
        if asked.moe_cache_hybrid or asked.moe_cache_cpu_share is not None:
            return [HYBRID if asked.moe_cache_hybrid else CPU_SHARE]
        if self._cache_would_idle:
            return [SPLIT]
        shares_memory = any(gpu.integrated for gpu in self.machine.gpus)
        if asked.moe_cache_mib == 0 or shares_memory or not self._all_layers_on_gpu:
            return [SPLIT]
        return [
            SPLIT,
            *[UPLOAD_CACHE] * (not asked.tunes_hybrid),
            *[HYBRID] * (asked.moe_cache_hybrid is None),
        ]

    def _best(self, kind: str, room: float) -> Layout | None:
        return min(self.layouts(kind, room), key=self.seconds, default=None)

    def layouts(self, kind: str, room: float) -> Iterator[Layout]:
        """Whole layers save their round trips, and a cache uses the same memory better."""
        sizes, n_layer = self.facts.expert_bytes, self.facts.n_layer
        counts = range(self.facts.host_layers_for(max(room, 0)), n_layer + 1)
        if self._base.n_cpu_moe == n_layer + 1:
            counts = range(n_layer + 1, n_layer + 2)
        if (given := self.given.n_cpu_moe) is not None:
            counts = range(given, given + 1)
        if kind == SPLIT:
            yield Layout(SPLIT, counts[0], ram_bytes=self._ram_for(counts[0]))
            return
        least = LEAST_CACHED_TOKENS * self.facts.used_share * sum(set(sizes))
        for count in counts:
            in_ram = sum(sizes[:count])
            mib = int(min(room - sum(sizes[count:]), in_ram + least + MIB) // MIB)
            ram_bytes = self._ram_for(count)
            pins = kind in (UPLOAD_CACHE, HYBRID) and not ram_bytes
            if in_ram and mib * MIB >= least and (kind == HYBRID or not ram_bytes):
                pinned = self._pinned_share(count) if pins else 0
                yield Layout(kind, count, mib * MIB, pinned=pinned, ram_bytes=ram_bytes)

    def fitted(self, layout: Layout, reason: str, **changes: Any) -> Choice:
        """Sums are not exact, least of all over several GPUs, so the dry run has the last word."""
        room, step = self.room, 1
        while (
            spare := self._fitting.least_spare(
                settings := self._settings_for(layout).but(**changes)
            )
        ) < 0:
            room, step = room + spare * step - MIB, step * 2
            if not (smaller := self._best(layout.kind, room)) or (smaller == layout and room < 0):
                return (
                    self._shrunk_to_fit(settings, reason)
                    if self.given.wants_cache
                    else self._without_experts()
                )
            layout = smaller
        return self._shrunk_to_fit(settings, reason)

    def _settings_for(self, layout: Layout) -> LoadSettings:
        settings: dict[str, Any] = {"n_cpu_moe": layout.n_host_layers}
        if layout.kind in CACHES:
            settings |= {
                "moe_cache_mib": layout.cache_bytes // MIB,
                "moe_cache_hybrid": layout.kind == HYBRID,
            }
        if layout.kind == HYBRID:
            settings["moe_cache_upload_mib"] = self.cost_model.upload_mib(
                layout, DEFAULT_UPLOAD_MIB
            )
        return self._base.but(**settings | self.given.arguments())

    def _tuned(self, options: list[Layout]) -> Choice | None:
        """The sizes follow the memory that is free now."""
        note = measurements.recall("tuning", self.tuning_key)
        for option in options:
            for layout in self.layouts(option.kind, self.room):
                if [layout.kind, layout.n_host_layers] == note.get("layout"):
                    changes = {
                        name: value
                        for name, value in note["changes"].items()
                        if not self.given.has(name)
                    }
                    return self.fitted(layout, "the fastest that `plan --tune` measured", **changes)
        return None

    def remember(self, layout: Layout, changes: dict[str, Any]) -> None:
        measurements.remember(
            "tuning",
            self.tuning_key,
            {"layout": [layout.kind, layout.n_host_layers], "changes": changes},
        )

    def _choice(self, settings: LoadSettings, reason: str) -> Choice:
        needs, n_layer = self._fitting.needs(settings), self.facts.n_layer
        n_host = min(settings.n_cpu_moe or 0, n_layer) * any(self.facts.expert_bytes)
        n_on_gpu = (settings.n_gpu_layers or 0) if self.machine.gpus else 0
        kind, n_cpu_layers = SPLIT if n_host else ALL_GPU, 0
        if 0 <= n_on_gpu <= n_layer:  # the head goes first
            kind, n_cpu_layers = PARTLY_GPU if n_on_gpu else CPU, n_layer + 1 - n_on_gpu
        if settings.cache_bytes:
            stock_cache = CPU_SHARE if settings.moe_cache_cpu_share else UPLOAD_CACHE
            kind = HYBRID if settings.hybrid else stock_cache
        ram_bytes = settings.ram_bytes * needs.reads_from_disk
        pinned = 0 if ram_bytes else pinning.share_with(settings, self.facts.expert_bytes[:n_host])
        layout = Layout(kind, n_host, settings.cache_bytes, n_cpu_layers, pinned, ram_bytes)
        return Choice(layout, settings.with_defaults(flash_attn=needs.flash_attn), needs, reason)

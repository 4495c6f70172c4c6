"""How many layers' experts are pinned, so that the GPU can fetch them while the CPU works."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from llamahybrid._planning import disk_tier
from llamahybrid._planning.costs import MIB
from llamahybrid._planning.dry_run import Memory
from llamahybrid._planning.hardware import Ram
from llamahybrid._settings.load import LoadSettings

PINNED_SHARE = 0.75  # of the available RAM
LEFT_TO_OTHERS = 1024 * MIB  # of what the driver pins: the desktop and a browser use it too


def limit(ram: Ram, others: Memory, expert_bytes: int, spare_commit: float) -> tuple[float, str]:
    """The most bytes of experts to pin, and why no more. The host's other weights are pinned with them."""
    # Where the page cache cannot hold the experts, it needs all the RAM that it can get.
    in_ram = ram.available * PINNED_SHARE * disk_tier.fits(ram, others, expert_bytes)
    return min(
        (in_ram, "RAM is too short to pin all experts"),
        (ram.pinnable - LEFT_TO_OTHERS - others.total, "Windows pins half of the RAM at most"),
        (spare_commit - others.weights, "Windows's commit limit is near"),
    )


def layers_within(expert_bytes: Sequence[int], budget: float) -> Sequence[int]:
    """The sizes of the first layers, as many as fit."""
    return expert_bytes[: bisect.bisect_right(list(itertools.accumulate(expert_bytes)), budget)]


def share_within(expert_bytes: Sequence[int], budget: float) -> float:
    return sum(layers_within(expert_bytes, budget)) / max(1, sum(expert_bytes))


def share_with(settings: LoadSettings, expert_bytes: Sequence[int]) -> float:
    """If the driver refuses none."""
    return share_within(expert_bytes, settings.pinned_bytes) if settings.use_mmap is False else 0

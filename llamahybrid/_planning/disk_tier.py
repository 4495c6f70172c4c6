"""When experts stay on disk, and how much RAM the rest then get."""

from __future__ import annotations

import math

from llamahybrid._planning.costs import MIB
from llamahybrid._planning.dry_run import LoadRequest, Memory
from llamahybrid._planning.hardware import Ram

# Of the free RAM: for checkpoints, the program around the model, and whatever starts later.
SPARE_SHARE, MOST_SPARE = 1 / 8, 2048 * MIB
# With less than this of the RAM that it could use, the page cache does better, and it needs no commit.
LEAST_COMMITTED_SHARE = 0.5


def beside_experts(host: Memory, expert_bytes: int) -> Memory:
    return Memory(max(0, host.weights - expert_bytes), host.context, host.compute, host.extras)


def fits(ram: Ram, others: Memory, expert_bytes: int) -> bool:
    """Most of a compute buffer is never touched, so it alone sends no model to the disk."""
    return expert_bytes + others.total - others.compute <= ram.available


def ram_bytes(
    request: LoadRequest,
    ram: Ram,
    others: Memory,
    expert_bytes: int,
    spare_commit: float = math.inf,
) -> int:
    """For experts, of which the host has `expert_bytes`; 0 if none need stay on disk, or none may."""
    given = request.settings
    if given.moe_ram_mib is not None or (given.wants_cache and not given.hybrid):
        return given.ram_bytes
    if fits(ram, others, expert_bytes):
        return 0
    left = ram.available - others.total - min(ram.available * SPARE_SHARE, MOST_SPARE)
    if (committable := spare_commit - others.weights) < left * LEAST_COMMITTED_SHARE:
        return 0
    whole_mib = int(min(left, committable) // MIB) * MIB
    return whole_mib if whole_mib >= expert_bytes * request.facts.used_share > 0 else 0

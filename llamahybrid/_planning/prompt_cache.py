"""How much RAM the prompt cache gets. On a small machine it competes with the experts, which come first."""

from __future__ import annotations

import math

from llamahybrid._native import lib
from llamahybrid._planning.costs import MIB
from llamahybrid._planning.dry_run import MemoryUse
from llamahybrid._settings.kinds import NO_LIMIT
from llamahybrid._settings.load import LoadSettings

# One conversation needs those after its system prompt, and before and after its last message.
LEAST_CHECKPOINTS, LEAST_MIB = 3, 16
ENOUGH_CONTEXTS, ENOUGH_CHECKPOINTS, MOST_MIB = 4, 24, 8192
SHARE_OF_SPARE_RAM = 0.5


def budget_mib(settings: LoadSettings, needs: MemoryUse, spare_ram: float) -> int:
    least = LEAST_MIB * MIB + LEAST_CHECKPOINTS * needs.checkpoint_bytes
    contexts = sum(each.context for each in (*needs.gpus, needs.host)) - settings.cache_bytes
    enough = ENOUGH_CONTEXTS * contexts + ENOUGH_CHECKPOINTS * needs.checkpoint_bytes
    wanted = 0 if settings.embedding else min(enough, MOST_MIB * MIB)
    room = spare_ram * SHARE_OF_SPARE_RAM - _unwritten_bytes(settings)
    return math.ceil(max(least, min(wanted, room)) / MIB)


def ram_bytes(settings: LoadSettings, needs: MemoryUse) -> int:
    """The most that it takes: a new checkpoint is copied before another makes room for it."""
    mib = settings.prompt_cache_mib or 0
    budget = math.ceil((LEAST_MIB if mib == NO_LIMIT else mib) * MIB)  # no more is set aside then
    return budget and budget + needs.checkpoint_bytes + _unwritten_bytes(settings)


def _unwritten_bytes(settings: LoadSettings) -> int:
    return int(lib.LH_UNWRITTEN_PROMPT_MIB * MIB) if settings.prompt_cache_disk_mib else 0

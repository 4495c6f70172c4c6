"""Doubtful arguments, which llama-cpp-python takes in silence."""

from __future__ import annotations

import difflib
import math
import warnings
from collections.abc import Collection, Iterable, Mapping

from llamahybrid._compat.options import RetiredOptions
from llamahybrid._settings.limits import OFFLOAD_BATCH
from llamahybrid._settings.load import LoadSettings

LANGCHAIN_ROPE = {"rope_freq_base": 10000.0, "rope_freq_scale": 1.0}


def warn_of_unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in sorted({*names} - {*known, *RetiredOptions.__annotations__}):
        hints = (f"; did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
        warnings.warn(f"Llama has no argument {name} and ignores it{''.join(hints)}", stacklevel=3)


def without_langchain_rope(given: LoadSettings, names: Collection[str]) -> LoadSettings:
    """LangChain, known by two retired arguments, passes Llama 2's RoPE unless its user sets one."""
    if "n_parts" not in names or "f16_kv" not in names:
        return given
    return given.but(
        **{name: 0.0 for name, usual in LANGCHAIN_ROPE.items() if getattr(given, name) == usual}
    )


def warn_of_harm(given: LoadSettings, metadata: Mapping[str, str]) -> None:
    if given.n_batch and given.n_batch < min(OFFLOAD_BATCH, given.n_ctx or math.inf):
        warnings.warn(f"n_batch={given.n_batch} makes prompts slow; 512 is usual", stacklevel=3)
    trained = float(metadata.get(f"{metadata.get('general.architecture')}.rope.freq_base", 10000))
    if given.rope_freq_base == 10000 != trained:
        message = f"rope_freq_base=10000 harms this model, which was trained with {trained:.0f}"
        warnings.warn(f"{message}; 0 uses the model's own", stacklevel=3)

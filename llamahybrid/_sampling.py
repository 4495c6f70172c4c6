"""Drawing the next token."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from llamahybrid._native import bridge, explaining, ffi
from llamahybrid._sequence import TokenSequence

NUMBERS = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repeat_penalty",
    "frequency_penalty",
    "presence_penalty",
    "mirostat_mode",
    "mirostat_tau",
    "mirostat_eta",
]
HUGE = 1e30  # stands for an infinite logit, which would make the probabilities NaN


def _settings(options: Mapping[str, Any], n_vocab: int) -> dict[str, Any]:
    for name in NUMBERS:
        if not isinstance(options[name], numbers.Real):
            raise TypeError(f"{name} must be a number, not {options[name]!r}")
        if not math.isfinite(options[name]):
            raise ValueError(f"{name} must be finite, not {options[name]}")
    biases = {int(token): float(bias) for token, bias in (options.get("logit_bias") or {}).items()}
    if wrong := [token for token in biases if not 0 <= token < n_vocab]:
        raise ValueError(f"logit_bias names {wrong[0]}, and the vocabulary has {n_vocab} tokens")
    grammar = options["grammar"]
    if grammar is not None and not hasattr(grammar, "_grammar"):
        raise TypeError("grammar must be a LlamaGrammar: use LlamaGrammar.from_string")
    return {name: float(options[name]) for name in NUMBERS} | {
        "logit_bias": [(token, min(max(bias, -HUGE), HUGE)) for token, bias in biases.items()],
        "grammar": grammar._grammar if grammar else "",
    }


class Sampler:
    def __init__(
        self,
        model: Any,
        options: Mapping[str, Any],
        *,
        seed: int,
        last_n: int,
        chat: Any = ffi.NULL,
    ) -> None:
        """`options` has the sampling arguments of `create_completion`."""
        settings = _settings(options, model.n_vocab()) | {"seed": seed % 2**32, "last_n": last_n}
        with explaining(ValueError):
            if not (
                handle := bridge.lh_new_sampler(model.pointer, json.dumps(settings).encode(), chat)
            ):
                raise ValueError("cannot sample with these settings")
        self._handle = ffi.gc(handle, bridge.lh_free_sampler)
        processors = options["logits_processor"] or []
        self._processors: list[Any] = (
            list(processors) if hasattr(processors, "__iter__") else [processors]
        )

    def draw(self, sequence: TokenSequence, position: int | None = None) -> int:
        """The token after this position; by default, after the last."""
        if not self._processors:
            return self._draw(sequence, position)
        # They run here and not inside llama.cpp, which would swallow their exceptions.
        raw = sequence.logits(position).copy()
        processed = raw.copy()
        history = sequence.tokens[: sequence.length if position is None else position + 1]
        for processor in self._processors:
            if (result := processor(history, processed)) is None:
                raise TypeError(f"the logits processor {processor!r} must return the scores")
            processed[:] = result
        if not processed.max() > -np.inf:
            raise ValueError("a logits processor has left NaN, or no token at all")
        logits = sequence.logits(position)
        try:
            np.minimum(processed, HUGE, out=logits)
            return self._draw(sequence, position)
        finally:
            logits[:] = raw

    def _draw(self, sequence: TokenSequence, position: int | None) -> int:
        row = sequence.row(position)
        with explaining(ValueError):
            if (token := bridge.lh_sample(self._handle, sequence.pointer, row)) < 0:
                raise ValueError("cannot draw a token")
        return int(token)

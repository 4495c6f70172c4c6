"""Drawing the next token."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from llamahybrid._engine.runner import LAST_ROW, Floats
from llamahybrid._engine.sequence import TokenSequence
from llamahybrid._native import bridge, ffi, with_native_errors
from llamahybrid._native.model import Model
from llamahybrid._settings.sampling import SamplingParams

HUGE = 1e30  # stands for an infinite logit, which would make the probabilities NaN


def _settings(params: SamplingParams, n_vocab: int) -> dict[str, Any]:
    biases = {int(token): float(bias) for token, bias in (params.logit_bias or {}).items()}
    if wrong := [token for token in biases if not 0 <= token < n_vocab]:
        raise ValueError(f"logit_bias names {wrong[0]}, and the vocabulary has {n_vocab} tokens")
    budget = params.thinking_budget_tokens
    return {name: float(value) for name, value in params.numbers().items()} | {
        "seed": params.seed % 2**32,
        "last_n": params.last_n,
        "logit_bias": [(token, min(max(bias, -HUGE), HUGE)) for token, bias in biases.items()],
        "thinking_budget_tokens": -1 if budget is None else int(budget),
        "grammar": params.grammar._grammar if params.grammar else "",
    }


class Sampler:
    def __init__(self, model: Model, params: SamplingParams, chat: Any = ffi.NULL) -> None:
        settings = _settings(params, model.n_vocab())
        with with_native_errors(ValueError):
            if not (
                handle := bridge.lh_new_sampler(model.pointer, json.dumps(settings).encode(), chat)
            ):
                raise ValueError("cannot sample with these settings")
        self._handle = ffi.gc(handle, bridge.lh_free_sampler)
        processors = params.logits_processor or []
        self._processors: list[Any] = (
            list(processors) if hasattr(processors, "__iter__") else [processors]
        )

    def draw(self, sequence: TokenSequence, position: int | None = None) -> int:
        """The token after this position; by default, after the last."""
        if not self._processors and sequence.row(position) != LAST_ROW:
            return self._draw(sequence, position)
        scores = self._processed(sequence, position)
        # llama.cpp's sampler reads only the context's own rows.
        row = sequence.runner.logits(sequence.row(position))
        original = row.copy()
        try:
            np.minimum(scores, HUGE, out=row)
            return self._draw(sequence, position)
        finally:
            row[:] = original

    def _processed(self, sequence: TokenSequence, position: int | None) -> Floats:
        """Processors run here and not inside llama.cpp, which would swallow their exceptions."""
        scores = sequence.logits(position).copy()
        history = sequence.tokens[: sequence.length if position is None else position + 1]
        for processor in self._processors:
            if (result := processor(history, scores)) is None:
                raise TypeError(f"the logits processor {processor!r} must return the scores")
            scores[:] = result
        if not scores.max() > -np.inf:
            raise ValueError("a logits processor has left NaN, or no token at all")
        return scores

    def _draw(self, sequence: TokenSequence, position: int | None) -> int:
        row = sequence.row(position)
        with with_native_errors(ValueError):
            if (token := bridge.lh_sample(self._handle, sequence.runner.pointer, row)) < 0:
                raise ValueError("cannot draw a token")
        return int(token)


def should_stop(criteria: Any, sequence: TokenSequence) -> bool:
    if criteria is None:
        return False
    return bool(criteria(sequence.tokens[: sequence.length], sequence.logits().copy()))

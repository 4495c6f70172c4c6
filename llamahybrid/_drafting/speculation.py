"""Drafting within one call."""

from __future__ import annotations

from typing import Any

import numpy as np

from llamahybrid._sequence import TokenSequence


class Speculation:
    def __init__(self, sequence: TokenSequence, draft_model: Any) -> None:
        self._sequence, self._draft_model = sequence, draft_model

    def step(self, token: int, n_left: int) -> list[int]:
        """Decodes the token, with a draft of the `n_left` tokens that may follow."""
        sequence, draft = self._sequence, []
        if self._draft_model is not None:
            proposed = self._draft_model(np.append(sequence.tokens[: sequence.length], np.intc(token)))
            draft = [int(each) for each in proposed[: min(n_left, sequence.n_batch) - 1]]
        sequence.step(token, draft)
        return draft

    def accept(self) -> None:
        self._sequence.accept()

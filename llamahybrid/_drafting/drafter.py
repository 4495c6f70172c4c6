"""What every drafter keeps for a sequence, and the two drafters that need no weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from llamahybrid._drafting.source import Source
from llamahybrid._engine.runner import Tokens
from llamahybrid._engine.sequence import TokenSequence
from llamahybrid._native import ffi, lib


class Proposer:
    """It follows one of the target's sequences, and may put its own work off until it is asked for a draft."""

    def __init__(self, sequence: TokenSequence) -> None:
        self.sequence = sequence
        self.in_use = False  # by the sequence's request

    def propose(self, source: Source, token: int, length: int) -> list[int]:
        """Up to `length` tokens to follow the sequence and then `token`."""
        raise NotImplementedError

    def decoded(self, position: int, tokens: Tokens, first_row: int) -> None:
        pass

    def rewound(self, position: int) -> None:
        pass

    def flush(self) -> None:
        pass

    def restored(self) -> None:
        pass

    def save(self) -> Any:
        """Plain values, for `load` after the target's state has been loaded."""

    def load(self, saved: Any) -> None:
        pass

    def history(self, token: int) -> Tokens:
        """An image's positions read as token 0."""
        return np.append(self.sequence.tokens[: self.sequence.length].clip(0), np.intc(token))


def ngram_draft(
    sequence: TokenSequence, token: int, length: int, *, only_if_sure: bool
) -> list[int]:
    """Continues as the text did after the longest earlier match of its end."""
    tokens, draft = ffi.from_buffer("int32_t[]", sequence.tokens), ffi.new("int32_t[]", length)
    count = lib.lh_draft_ngram(tokens, sequence.length, token, length, only_if_sure, draft)
    return list(draft[0:count])


class Ngram(Proposer):
    def propose(self, source: Source, token: int, length: int) -> list[int]:
        return ngram_draft(self.sequence, token, length, only_if_sure=False)


class DraftModel(Proposer):
    """A llama-cpp-python `draft_model`."""

    def propose(self, source: Source, token: int, length: int) -> list[int]:
        assert source.function
        draft = source.function(self.history(token))[:length]
        return list(self.sequence.runner.checked(draft).tolist())

"""How many tokens to draft; csrc/draft/lengths.hpp decides, for the server too."""

from __future__ import annotations

from collections.abc import Sequence

from llamahybrid._native import ffi, lib

FIXED = -1  # as the first length


class Lengths:
    def __init__(self, longest: int, first: int) -> None:
        self._pointer = ffi.gc(lib.lh_new_lengths(longest, first), lib.lh_free_lengths)

    def choose(self, n_left: int, min_output: int) -> int:
        return int(lib.lh_choose_length(self._pointer, n_left, min_output))

    def record(self, asked: int, accepted: Sequence[int], seconds: float, miss_rate: float) -> None:
        lib.lh_record_step(self._pointer, asked, list(accepted), len(accepted), seconds, miss_rate)

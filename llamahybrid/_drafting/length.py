"""Chooses the draft length that has lately given the most tokens a second, down to none."""

from __future__ import annotations

import collections
import statistics

LADDER = (0, 1, 2, 3, 4, 5, 7, 11, 15, 23, 30)
HOLD, TRIAL = 48, 6  # steps; every change of length rebuilds the graph
GIVE_UP = 4  # wrong drafts in a row end a trial, and three times as many end a hold
TRIAL_SHARE = 0.008  # of the time, may be lost to trials
MARGIN = 1.03  # a change must promise this much
MEMORY = 0.985  # of the acceptance counts, by step
PRIOR_ACCEPTANCE, PRIOR_WEIGHT = 0.6, 2
GUESSED_GROWTH = 0.3  # of a step's cost with each drafted token, until it is measured


class LengthChooser:
    def __init__(self, longest: int, first: int) -> None:
        self._ladder = sorted({longest, *(length for length in LADDER if length < longest)})
        self.length = self._best = min(first, longest)
        self._seconds: dict[
            int, collections.deque[float]
        ] = {}  # the least recently run comes first
        self._tried, self._right = [0.0] * longest, [0.0] * longest
        self._on_trial, self._steps_left, self._n_wrong = True, TRIAL, 0
        self._trial_seconds, self._trial_tokens = 0.0, 0
        self._credit = 0.0

    def record(self, asked: int, drafted: int, accepted: int, seconds: float) -> None:
        """A drafter may offer less than it was asked for."""
        length = asked if drafted else 0
        self._seconds[length] = self._seconds.pop(length, collections.deque(maxlen=2 * TRIAL))
        self._seconds[length].append(seconds)
        self._credit = min(self._credit + seconds * TRIAL_SHARE, seconds)
        if drafted:
            self._fade(MEMORY)
            for position in range(min(accepted + 1, asked)):
                self._tried[position] += 1
                self._right[position] += position < accepted
            self._n_wrong = 0 if accepted else self._n_wrong + 1
        if length != self.length:
            return
        self._trial_seconds, self._trial_tokens = (
            self._trial_seconds + seconds,
            self._trial_tokens + accepted + 1,
        )
        self._steps_left -= 1
        if not self._steps_left or self._n_wrong >= GIVE_UP * (1 if self._on_trial else 3):
            self._choose()

    def _choose(self) -> None:
        if self._best or self._on_trial:  # plain steps teach nothing about drafts
            rates = {length: self._rate(length) for length in self._neighbours()}
            rates[self._best] = self._rate(self._best) * MARGIN
            self._best = max(rates, key=lambda length: rates[length])
        if self._on_trial:
            self._credit -= max(
                0, self._trial_seconds - self._trial_tokens / self._rate(self._best)
            )
        self.length, self._on_trial = self._best, self._best not in self._seconds
        if not self._on_trial and (other := self._worth_trying()) is not None:
            self.length, self._on_trial = other, True
            if not self._best:
                self._fade(0.5)
        self._steps_left = TRIAL if self._on_trial else HOLD
        self._trial_seconds = self._trial_tokens = self._n_wrong = 0

    def _worth_trying(self) -> int | None:
        if 0 not in self._seconds:  # whether drafting pays at all is the first thing to know
            return 0
        if self._on_trial or self._credit < 0:
            return None
        by_age = list(self._seconds)
        return min(
            self._neighbours(),
            key=lambda length: by_age.index(length) if length in by_age else -1,
            default=None,
        )

    def _neighbours(self) -> list[int]:
        """Kernels favour some batch sizes, so from none it looks further."""
        at = self._ladder.index(self._best)
        near = self._ladder[max(0, at - 1) : at + (2 if at else 4)]
        return sorted({0, *near} - {self._best})

    def _fade(self, factor: float) -> None:
        self._tried, self._right = (
            [count * factor for count in counts] for counts in (self._tried, self._right)
        )

    def _rate(self, length: int) -> float:
        tokens = reached = 1.0
        acceptance = PRIOR_ACCEPTANCE
        for tried, right in zip(self._tried[:length], self._right, strict=False):
            acceptance = (right + PRIOR_WEIGHT * acceptance) / (tried + PRIOR_WEIGHT)
            reached *= acceptance
            tokens += reached
        return tokens / self._cost(length)

    def _cost(self, length: int) -> float:
        nearest = min(self._seconds, key=lambda measured: abs(measured - length))
        limit = 1.5 * statistics.median(self._seconds[nearest])  # stalls and rebuilds
        measured = statistics.fmean(min(seconds, limit) for seconds in self._seconds[nearest])
        return max(measured, 1e-9) * (1 + GUESSED_GROWTH * length) / (1 + GUESSED_GROWTH * nearest)

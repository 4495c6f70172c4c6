"""Drafting within one call."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from llamahybrid._drafting.drafter import Drafter
from llamahybrid._drafting.length import Lengths
from llamahybrid._engine.generation import Speculation
from llamahybrid._native import devices, llama


@dataclass(frozen=True)
class DraftStats:
    """Totals since the model was loaded. A step is one verification of a draft."""

    drafted: int
    accepted: int
    steps: int
    accepted_by_position: tuple[int, ...]
    drafted_by_position: tuple[int, ...]

    def __str__(self) -> str:
        if not self.drafted:
            return "no drafts"
        return (
            f"{self.accepted / self.drafted:.0%} of {self.drafted:,} drafted tokens accepted, "
            f"{1 + self.accepted / self.steps:.2f} tokens a step"
        )


class DraftCounter:
    def __init__(self) -> None:
        self.drafted: list[int] = []  # by position
        self.accepted: list[int] = []

    def clear(self) -> None:
        self.drafted, self.accepted = [], []

    def add_draft(self, length: int) -> None:
        for counts in (self.drafted, self.accepted):
            counts += [0] * (length - len(counts))
        for position in range(length):
            self.drafted[position] += 1

    def stats(self) -> DraftStats:
        steps = max(self.drafted, default=0)
        return DraftStats(
            sum(self.drafted), sum(self.accepted), steps, tuple(self.accepted), tuple(self.drafted)
        )


@dataclass
class _Step:
    asked: int
    drafted: int
    seconds: float
    accepted: int = 0


class WithDrafter(Speculation):
    def __init__(
        self, drafter: Drafter, lengths: Lengths, min_output: int, counter: DraftCounter
    ) -> None:
        super().__init__(drafter.sequence)
        self._drafter, self._counter = drafter, counter
        self._lengths, self._min_output = lengths, min_output
        self._last: _Step | None = None

    def step(self, token: int, n_left: int) -> list[int]:
        sequence = self._sequence
        if last := self._last:
            self._lengths.record(last.asked, [last.accepted] * bool(last.drafted), last.seconds)
        asked = 0 if sequence.embedded_until else self._lengths.choose(n_left, self._min_output)

        start = devices.now()
        sequence.sync_memory()
        proposed = self._drafter.propose(token, asked) if asked else []
        draft = list(itertools.takewhile(lambda each: 0 <= each < sequence.n_vocab, proposed))
        sequence.step(token, draft)
        llama.llama_synchronize(sequence.ctx)
        self._last = _Step(asked, len(draft), devices.now() - start)
        self._counter.add_draft(len(draft))
        return draft

    def accept(self) -> None:
        super().accept()
        assert self._last
        self._counter.accepted[self._last.accepted] += 1
        self._last.accepted += 1

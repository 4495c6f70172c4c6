"""Speculative decoding within the engine's steps: drafts for each request, and their counters."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from llamahybrid._drafting import features
from llamahybrid._drafting.drafter import Proposer, ngram_draft
from llamahybrid._drafting.length import Lengths
from llamahybrid._drafting.loaded import LoadedDrafter
from llamahybrid._drafting.source import Source
from llamahybrid._engine.request import Request
from llamahybrid._engine.sequence import TokenSequence
from llamahybrid._settings.draft_config import DraftConfig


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


@dataclass(frozen=True)
class Drafting:
    """A call's choice of drafter."""

    drafter: LoadedDrafter
    source: Source
    config: DraftConfig


@dataclass
class _Draft:
    lengths: Lengths
    n_asked: int
    n_drafted: int
    n_accepted: int = 0


class Speculator:
    """The engine's drafter: it asks each request's own, and learns how long a draft pays."""

    def __init__(self, own: LoadedDrafter | None) -> None:
        self._own, self.counter = own, DraftCounter()
        self._lengths: dict[object, Lengths] = {}
        self._drafts: dict[Request, _Draft] = {}  # of the last step
        self._seconds: float | None = None
        self._miss_rate = 0.0

    def follow(self, sequence: TokenSequence) -> None:
        if self._own:
            self._own.on(sequence)

    def start(self, request: Request, sequence: TokenSequence) -> None:
        drafting: Drafting | None = request.drafting
        is_used = drafting and request.n_left >= features.min_output(drafting.config)
        proposer = drafting.drafter.on(sequence) if drafting else None
        for each in sequence.followers:
            if isinstance(each, Proposer):
                each.in_use = bool(is_used) and each is proposer

    def propose(self, requests: Sequence[Request], longest: int) -> list[list[int]]:
        self._record()
        drafts = []
        for request in requests:
            try:
                drafts.append(self._propose(request, len(requests), longest))
            except Exception as error:  # a program's own draft_model, say
                request.end(error)
                drafts.append([])
        return drafts

    def _propose(self, request: Request, n_requests: int, longest: int) -> list[int]:
        drafting: Drafting | None = request.drafting
        if not (drafting and longest and (sequence := request.sequence)) or sequence.images:
            return []
        drafter, source, config = drafting.drafter, drafting.source, drafting.config
        shape = min(longest, source.longest_draft(config)), source.first_length(config)
        # The more replies share a step, the less a draft pays.
        if (key := (drafter, shape, n_requests.bit_length())) not in self._lengths:
            self._lengths[key] = Lengths(*shape)
        draft: list[int] = []
        if n_asked := self._lengths[key].choose(request.n_left, features.min_output(config)):
            drafter.configure(config)
            token, n_vocab = int(request.tokens[-1]), sequence.runner.n_vocab
            if source.has_weights and config.adaptive:
                draft = ngram_draft(sequence, token, n_asked, only_if_sure=True)
            proposed = draft or drafter.on(sequence).propose(source, token, n_asked)
            draft = list(itertools.takewhile(lambda each: 0 <= each < n_vocab, proposed))
        self._drafts[request] = _Draft(self._lengths[key], n_asked, len(draft))
        self.counter.add_draft(len(draft))
        return draft

    def verified(self, seconds: float | None, miss_rate: float) -> None:
        self._seconds, self._miss_rate = seconds, miss_rate

    def accepted(self, request: Request) -> None:
        if (draft := self._drafts.get(request)) and draft.n_accepted < draft.n_drafted:
            self.counter.accepted[draft.n_accepted] += 1
            draft.n_accepted += 1

    def _record(self) -> None:
        """Only now is it known what was accepted: a reader may take the tokens one by one."""
        drafts, seconds, self._drafts, self._seconds = self._drafts, self._seconds, {}, None
        accepted: dict[tuple[Lengths, int], list[int]] = {}
        for request, draft in drafts.items():
            if request.is_wanted:  # or it has stopped in the middle of its draft
                counts = accepted.setdefault((draft.lengths, draft.n_asked), [])
                counts += [draft.n_accepted] * bool(draft.n_drafted)
        if seconds is not None and len(accepted) == 1:  # a mixed step tells the cost of neither
            [((lengths, n_asked), counts)] = accepted.items()
            lengths.record(n_asked, counts, seconds, self._miss_rate)

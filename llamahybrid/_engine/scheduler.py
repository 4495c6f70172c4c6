"""Which requests have a sequence in the context, and what they start from."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from llamahybrid._engine.prompt_cache import PromptCache
from llamahybrid._engine.request import Request
from llamahybrid._engine.runner import Runner, shared_prefix
from llamahybrid._engine.sequence import TokenSequence

EXPECTED_REPLY = 128  # tokens; a reply that outgrows the context waits in the prompt cache
WORTH_WAITING = 8  # tokens of a prompt that another request is about to read
# A turn is counted in drawn tokens. It is long enough that moving the sequence costs little.
LEAST_TURN, TURN_PER_TOKEN_HELD, TURN_PER_TOKEN_REREAD = 64, 1 / 128, 1 / 4


class Scheduler:
    def __init__(self, runner: Runner, cache: PromptCache, n_parallel: int) -> None:
        self._runner = runner
        self.sequences = [TokenSequence(runner, cache, number) for number in range(n_parallel)]
        self.latest = self.sequences[0]  # that of the last call to start or finish
        self.running: dict[Request, TokenSequence] = {}  # oldest first
        self.waiting: list[Request] = []
        self._is_full = False  # the running requests have outgrown the KV cache
        runner.make_room = self._make_room

    def drop_ended(self) -> None:
        self.waiting = [request for request in self.waiting if not request.has_ended]
        for request in [request for request in self.running if request.has_ended]:
            self.release(request)

    def release(self, request: Request) -> None:
        """Its sequence stays as it is, for the next prompt."""
        self.running.pop(request, None)
        request.sequence, self._is_full = None, False

    def admit(self) -> Iterator[tuple[Request, TokenSequence]]:
        """In order of arrival. The caller starts each before the next is chosen."""
        for request in [request for request in self.waiting if request.is_wanted]:
            if self._waits_for_prefix(request):
                continue
            while len(self.running) == len(self.sequences) or not self._fits(request):
                if not (passed := self._passed_by(request)):
                    return
                self.suspend(passed)
            yield request, self._sequence_for(request)

    def start(self, request: Request, sequence: TokenSequence) -> None:
        """Gives it as much of its text as has been read before."""
        tokens, is_alone = request.tokens, not self.running
        snapshot, self.latest = request.snapshot, sequence
        self.seat(request, sequence)
        if self._n_cells_at_most() > self._runner.n_ctx and self._runner.shares_cells:
            self.free_idle()
        most = request.length - 1 if request.reads_logits is None else request.reads_logits
        if snapshot:
            sequence.load(snapshot)
            sequence.set_length(sequence.n_shared(tokens))
        elif request.reads_logits is not None or not _has_read(sequence, request):
            others = [each for each in self.sequences if each is not sequence and each.length]
            sequence.begin(tokens, min(most, request.length - 1), others)
        if is_alone:  # attention would pass over their cells
            self.free_idle()
        request.turn = LEAST_TURN + request.length * TURN_PER_TOKEN_HELD
        if request.n_reused is None:
            request.n_reused = sequence.length
        else:
            request.turn += (request.length - sequence.length) * TURN_PER_TOKEN_REREAD

    def seat(self, request: Request, sequence: TokenSequence) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        self.running[request] = request.sequence = sequence
        request.snapshot = None

    def suspend(self, request: Request) -> TokenSequence:
        """It waits, and goes on later from the prompt cache or its snapshot."""
        sequence = self.running[request]
        if request.keeps_snapshot:
            request.snapshot = sequence.snapshot()
        self.release(request)
        self.waiting.append(request)
        return sequence

    def vacate(self, sequences: Collection[TokenSequence]) -> None:
        for request in [each for each, its in self.running.items() if its in sequences]:
            self.suspend(request).store()

    def free_idle(self, *, but: Collection[int] = ()) -> bool:
        """Moves them to the prompt cache, and says whether there were any."""
        idle = [each for each in self.idle() if each.length and each.id not in but]
        for sequence in idle:
            sequence.store()
            sequence.rewind(0)
        return bool(idle)

    def relieve(self) -> bool:
        """For a batch that does not fit: the newest request waits. False if it is alone."""
        if is_shared := len(self.running) > 1:
            self.suspend(next(reversed(self.running)))
            self._is_full = self.free_idle()
        return is_shared

    def _make_room(self, needed: Collection[int]) -> bool:
        if self.free_idle(but=needed):
            return True
        others = [each for each, its in self.running.items() if its.id not in needed]
        if others:
            self.suspend(min(reversed(others), key=lambda request: request.is_wanted))
            self.free_idle(but=needed)
            self._is_full = True
        return bool(others)

    def idle(self) -> list[TokenSequence]:
        taken = set(self.running.values())
        return [sequence for sequence in self.sequences if sequence not in taken]

    def _sequence_for(self, request: Request) -> TokenSequence:
        """A call alone gets the first, where llama.cpp's own functions look for it."""
        if not self.running:
            return self.sequences[0]
        return max(self.idle(), key=lambda sequence: sequence.n_shared(request.tokens))

    def _waits_for_prefix(self, request: Request) -> bool:
        if request.n_reused is not None or request.snapshot or request.reads_logits is not None:
            return False
        for other, sequence in self.running.items():
            if other.is_wanted and not other.n_drawn:
                n_shared = shared_prefix(other.tokens, request.tokens[:-1])
                if n_shared >= sequence.length + WORTH_WAITING and not sequence.images:
                    sequence.expect_fork(n_shared)
                    return True
        return False

    def _passed_by(self, request: Request) -> Request | None:
        """One that nobody reads, or that has had its turn. Only so many replies wait half done."""
        if paused := next((each for each in self.running if not each.is_wanted), None):
            return paused
        n_half_done = sum(each.is_wanted and each.n_reused is not None for each in self.waiting)
        if request.n_reused is None and n_half_done >= len(self.sequences):
            return None
        others = (each for each in self.running if not (each.is_patient and request.is_patient))
        return next((each for each in others if each.turn <= 0), None)

    def _fits(self, request: Request) -> bool:
        if not self.running or not self._runner.shares_cells:
            return True
        requests, n_ctx = [*self.running, request], self._runner.n_ctx
        n_cells = sum(map(_expected_length, requests))
        return not self._is_full and (n_cells <= n_ctx or n_cells - _n_shared(requests) <= n_ctx)

    def _n_cells_at_most(self) -> int:
        idle = sum(sequence.length for sequence in self.idle())
        return idle + sum(map(_expected_length, self.running))


def _expected_length(request: Request) -> int:
    held = request.sequence.length if request.sequence else 0
    n_cells = request.length + request.n_extra_cells
    return max(held * request.keeps_snapshot, n_cells + min(request.n_left, EXPECTED_REPLY))


def _has_read(sequence: TokenSequence, request: Request) -> bool:
    """As after `eval` of the whole prompt."""
    is_same = sequence.length == request.length == sequence.n_shared(request.tokens)
    return is_same and sequence.has_logits() and sequence.is_intact()


def _n_shared(requests: Sequence[Request]) -> int:
    """The cells that they save by having the starts of their texts in common."""
    texts = sorted((request.tokens for request in requests), key=lambda tokens: tokens.tobytes())
    return sum(itertools.starmap(shared_prefix, itertools.pairwise(texts)))

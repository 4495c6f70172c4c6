"""llama-cpp-python's token-level calls, on the sequence that is theirs."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from llamahybrid._compat.handlers import Handlers
from llamahybrid._engine.engine import Engine
from llamahybrid._engine.own_sequence import OwnSequence
from llamahybrid._engine.request import Client, Request
from llamahybrid._engine.runner import Floats
from llamahybrid._engine.sampler import Sampler, should_stop
from llamahybrid._engine.sequence import TokenSequence


class LowLevel:
    def __init__(self, engine: Engine, own: OwnSequence, handlers: Handlers) -> None:
        self._engine, self._own, self._handlers = engine, own, handlers

    @contextlib.contextmanager
    def _claimed(self, *, afresh: bool = False) -> Iterator[TokenSequence]:
        with self._engine.lock.hold():
            yield self._own.claim(afresh=afresh)

    def set_length(self, length: int) -> None:
        with self._claimed() as sequence:
            self._handlers.note_length(min(length, sequence.length))
            sequence.set_length(length)

    def reset(self) -> None:
        with self._claimed(afresh=True) as sequence:
            self._handlers.note_length(0)
            if not self._engine.runner.has_memory:
                return
            if self._handlers.call:  # a vision handler only wants the sequence
                sequence.store()
            else:
                self._engine.forget_prompts()
            sequence.rewind(0)

    def eval(self, tokens: Sequence[int], *, every_logit: bool) -> None:
        with self._claimed() as sequence:
            self._handlers.note_length(sequence.length)
            sequence.extend(tokens, "all" if every_logit else "last")

    def scores(self) -> Floats:
        with self._engine.lock.hold():
            return self._own.visit().keep_scores()

    def last_logits(self) -> list[float]:
        with self._engine.lock.hold():
            (sequence := self._own.visit()).read_last_token()
            return list(sequence.logits().tolist())

    def sample(self, sampler: Sampler, position: int | None) -> int:
        with self._claimed() as sequence:
            if not sequence.length:
                raise ValueError("there is nothing to sample after: call eval first")
            if position in (None, sequence.length - 1):
                sequence.read_last_token()
            return sampler.draw(sequence, position)

    def generate(
        self, tokens: Sequence[int], sampler: Sampler, criteria: Any, drafting: Any, *, reset: bool
    ) -> Generator[int, Sequence[int] | None, None]:
        """While its reader has a token, the sequence ends just before that token."""
        engine, client, seen = self._engine, _OneByOne(sampler, criteria), self._own.view()
        history = [*([] if reset else seen.tokens[: seen.length].tolist()), *tokens]
        if not history:
            raise ValueError("generate needs at least one token")
        request = None
        while request is None or len(history) <= engine.runner.n_ctx:
            # Tokens have been sent to it, or another call has used its sequence meanwhile.
            if not request or request.has_ended or request.length != len(history):
                prompt = engine.runner.checked(history)
                room = engine.runner.n_ctx - len(prompt) + 1
                request = Request(
                    prompt, room, client, drafting=drafting, snapshot=self._own.images_in(prompt)
                )
            self._own.generate(request)
            token = self._next_token(request)
            if client.has_stopped:
                return
            history += [token, *((yield token) or ())]

    def _next_token(self, request: Request) -> int:
        request.allowance = 1
        try:
            self._engine.wait(lambda: not request.is_wanted)
        finally:
            request.allowance = 0
        if request.error:
            raise request.error
        return int(request.tokens[-1])


class _OneByOne(Client):
    def __init__(self, sampler: Sampler, criteria: Any) -> None:
        self._sampler, self._criteria = sampler, criteria
        self.has_stopped = False

    def draw(self, sequence: TokenSequence) -> int:
        return self._sampler.draw(sequence)

    def add(self, token: int, sequence: TokenSequence) -> bool:
        self.has_stopped = should_stop(self._criteria, sequence)
        return True  # the request stays, as it keeps the sequence for its caller

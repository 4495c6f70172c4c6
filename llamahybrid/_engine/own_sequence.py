"""The sequence that llama-cpp-python's token-level calls see.

It is that of the latest call, as in llama-cpp-python. But once a thread or a task has changed it, it
is theirs until they make a call of their own: other callers' replies then run beside it.
"""

from __future__ import annotations

import numpy as np

from llamahybrid._engine.cancellation import caller
from llamahybrid._engine.engine import Engine
from llamahybrid._engine.request import Client, Request
from llamahybrid._engine.runner import Tokens, shared_prefix
from llamahybrid._engine.sequence import Snapshot, TokenSequence


class OwnSequence:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._first = engine.scheduler.sequences[0]  # llama.cpp's own functions expect it there
        self._owner: object = None
        self._reservation: Request | None = None  # a request that is paused, but in `generate`
        self.has_run_tokens = False  # since it was reserved; otherwise it was only reset or loaded

    @property
    def is_anothers(self) -> bool:
        return self._reservation is not None and self._owner is not caller()

    def view(self) -> TokenSequence | Snapshot:
        """Its tokens, wherever they are. It needs no lock."""
        kept = self._reservation if self._owner is caller() else None
        return (kept and (kept.sequence or kept.snapshot)) or self._scheduler.latest

    def images_in(self, prompt: Tokens) -> Snapshot | None:
        """If a program has put images into it, and the prompt has its stand-ins for them."""
        seen = self.view()
        if not (seen.images and seen.images.stop <= shared_prefix(seen.tokens, prompt)):
            return None
        return seen if isinstance(seen, Snapshot) else seen.snapshot()

    def visit(self, source: TokenSequence | Snapshot | None = None) -> TokenSequence:
        """Brings it into the context's first sequence, to be read."""
        source, kept = source or self.view(), self._reservation
        if source is self._first:
            return self._first
        snapshot = source if isinstance(source, Snapshot) else source.snapshot()
        self._scheduler.vacate([self._first])
        self._first.load(snapshot)
        if kept and source is kept.snapshot:
            self._scheduler.seat(kept, self._first)
        self._scheduler.latest = self._first
        return self._first

    def claim(self, *, afresh: bool = False) -> TokenSequence:
        """To be changed. With `afresh`, the caller is about to replace all its tokens."""
        if not afresh:
            self.visit()
        kept = self._reservation
        if not (kept and kept.sequence is self._first and kept.client is _NOBODY):
            self._scheduler.seat(self._reserve(Request(_NO_TOKENS, 0, _NOBODY)), self._first)
        self._owner, self._scheduler.latest = caller(), self._first
        self.has_run_tokens = not afresh
        return self._first

    def generate(self, request: Request) -> None:
        """Makes this request the reservation. It stays so while its reader has a token."""
        if request is not self._reservation:
            self._engine.start(self._reserve(request), self._first)
        self._owner, self.has_run_tokens = caller(), True

    def give_way(self) -> None:
        """To a call that its owner is making."""
        if self._reservation and self._owner is caller():
            self._release()

    def _reserve(self, request: Request) -> Request:
        self._release()
        self._scheduler.vacate([self._first])
        request.allowance, request.keeps_snapshot, request.cancelled = 0, True, None
        self._reservation = request
        return request

    def _release(self) -> None:
        if self._reservation:
            self._engine.cancel(self._reservation)
        self._reservation = self._owner = None
        self._scheduler.drop_ended()


_NOBODY, _NO_TOKENS = Client(), np.zeros(0, np.intc)

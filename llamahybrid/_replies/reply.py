"""One request to the engine, from its prompt's tokens to pieces of text and a reason to finish."""

from __future__ import annotations

import collections
import math
import time
import uuid
import warnings
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from llamahybrid._engine.cancellation import check_cancellation
from llamahybrid._engine.engine import Engine
from llamahybrid._engine.images import Prompt
from llamahybrid._engine.request import Client, Request
from llamahybrid._engine.runner import Floats
from llamahybrid._engine.sampler import Sampler, should_stop
from llamahybrid._engine.sequence import TokenSequence
from llamahybrid._llama_cpp.llama import Llama as Stock
from llamahybrid._native import bridge, ffi, issue_warnings, llama
from llamahybrid._replies.request import LoadedModel, ReplyRequest
from llamahybrid._replies.text import CONTEXT_TOKENS, Detokenizer, Logprobs, Piece, StopStrings

# While others run the engine, a stream goes this many tokens ahead of its reader, and so stays in their batches.
LOOKAHEAD = 8


class Reply(Client):
    def __init__(
        self,
        model: LoadedModel,
        prompt: Prompt,
        request: ReplyRequest,
        *,
        stops: StopStrings | None = None,
        chat: Any = ffi.NULL,
        visible: Container[int] = (),
        is_chat: bool = False,
        scores_prompt: bool = False,
    ) -> None:
        """Checks the request; the model runs in `pieces`. Without `chat`, a handler has made its prompt."""
        self._model, self._engine, self._asked = model, model.engine, request
        self.totals: dict[str, Any] = {}  # usage and timings, once it has finished
        if (n_tokens := prompt.n_tokens) >= (n_ctx := model.engine.runner.n_ctx):
            raise ValueError(f"Requested tokens ({n_tokens}) exceed context window of {n_ctx}")
        tokens, self._tiles = prompt
        n_ctx -= n_tokens - len(tokens)  # in positions
        self._prompt = (
            np.array(tokens, np.intc) if self._tiles else model.engine.runner.checked(tokens)
        )
        if self._prompt[:2].tolist() == [model.weights.token_bos()] * 2:
            message = "Detected duplicate leading BOS token in prompt: it is read as you gave it"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._stops = stops or StopStrings(request.stop)
        self._sampler = Sampler(model.weights, request.sampling, chat)

        self._images = model.own_sequence.images_in(self._prompt)
        self._is_chat, self._cache = is_chat, None if self._images or self._tiles else model.cache
        if is_chat and not self._images:
            parser = (
                ffi.new("struct lh_reply_parser *", bridge.lh_parser_of(chat)) if chat else chat
            )
            respelled = model.engine.prompt_cache.respelled(self._prompt, parser)
            self._prompt = respelled if len(respelled) < n_ctx else self._prompt
        model.own_sequence.give_way()
        limit, room = request.max_tokens, n_ctx - len(self._prompt)
        self._max_tokens = min(int(limit), room) if limit and limit > 0 else room

        self.header = {
            "id": f"cmpl-{uuid.uuid4()}",
            "created": int(time.time()),
            "model": request.model_name,
        }
        self.finish_reason = "length"
        self.request: Request | None = None  # once it has started
        before = [token for token in self._prompt[-CONTEXT_TOKENS:].tolist() if token >= 0]
        self._detokenizer = Detokenizer(model.detokenize, before, visible)
        self._tokens: list[int] = []
        self._unread: collections.deque[Piece] = collections.deque()
        self._prompt_logprobs: list[Logprobs] | None = [] if scores_prompt else None
        self._sequence: TokenSequence | None = None  # of its last token

    def start(self, *, is_patient: bool = False) -> Request:
        if self._cache:
            self._cache.restore(self._prompt.tolist())
            self._model.own_sequence.give_way()
        if self._model.verbose:
            llama.llama_perf_context_reset(self._engine.runner.ctx)
        self.request = Request(
            self._prompt,
            self._max_tokens,
            self,
            drafting=self._model.drafting,
            is_chat=self._is_chat,
            reads_logits=None if self._prompt_logprobs is None else 0,
            snapshot=self._images,
            tiles=self._tiles,
        )
        self.request.is_patient, self._images = is_patient, None
        self._engine.add(self.request)
        return self.request

    def pieces(self, *, streaming: bool) -> Iterator[Piece]:
        """Its reader takes the model's lock only to wait, so it never falls behind others' steps."""
        lock = self._engine.lock
        with lock.hold():
            request = self.request or self.start()
            request.allowance = LOOKAHEAD
        try:
            while not request.has_ended or self._unread:
                if self._unread:
                    yield self._unread.popleft()
                    continue
                request.allowance = LOOKAHEAD if streaming else math.inf
                with lock.hold():
                    self._engine.wait(lambda: request.has_ended or (streaming and self._has_news()))
        finally:
            self._engine.cancel(request)
        with lock.hold():
            if request.error:
                raise request.error
            last = self._finish(request)
        yield from last

    def _has_news(self) -> bool:
        """A possible stop string may hold back more tokens than it was allowed."""
        return bool(self._unread) or not (self.request and self.request.allowance)

    def progressed(self, n_read: int, n_prompt: int) -> None:
        if self._asked.progress:
            self._asked.progress(n_read, n_prompt)

    def read(self, sequence: TokenSequence, positions: range) -> None:
        assert self._prompt_logprobs is not None
        for position in range(positions.start, min(positions.stop, len(self._prompt) - 1)):
            following = int(self._prompt[position + 1])
            self._prompt_logprobs.append(self._rank(following, sequence.logits(position)))

    def draw(self, sequence: TokenSequence) -> int:
        return self._sampler.draw(sequence)

    def add(self, token: int, sequence: TokenSequence) -> bool:
        self._sequence = sequence
        ends = llama.llama_vocab_is_eog(self._model.weights.vocab, token)
        if not (stops := should_stop(self._asked.stopping_criteria, sequence) or ends):
            self._tokens.append(token)
            logprobs = (
                None if self._asked.logprobs is None else self._rank(token, sequence.logits())
            )
            self._unread += self._stops.add(Piece(token, self._detokenizer.add(token), logprobs))
        if stops or self._stops.found:
            self.finish_reason = "stop"
        if self.finish_reason == "stop" or len(self._tokens) == self._max_tokens:
            del self._sampler  # it is as large as the vocabulary, and a batch keeps its replies
        return self.finish_reason != "stop"

    def scored_prompt(self) -> list[Piece]:
        """After `pieces`; empty unless it `scores_prompt`."""
        if self._prompt_logprobs is None:
            return []
        prompt = self._prompt.tolist()
        logprobs = [Logprobs(self._spell(prompt[0]), None, None), *self._prompt_logprobs]
        texts = map(Detokenizer(self._model.detokenize).add, prompt)
        return list(map(Piece, prompt, texts, logprobs))

    def _spell(self, token: int) -> bytes:
        return self._model.detokenize([token])

    def _rank(self, token: int, logits: Floats) -> Logprobs:
        logprobs = Stock.logits_to_logprobs(logits)
        count = min(max(int(self._asked.logprobs or 0), 0), len(logprobs))
        best = np.argpartition(-logprobs, count - 1)[:count]
        ranked = sorted(best.tolist(), key=lambda other: -logprobs[other])
        top = [(self._spell(other), float(logprobs[other])) for other in ranked]
        return Logprobs(self._spell(token), float(logprobs[token]), top)

    def _finish(self, request: Request) -> list[Piece]:
        n_prompt, n_reused = map(request.n_cells_before, (request.n_prompt, request.n_reused or 0))
        n_reply = len(self._tokens)
        self.totals["usage"] = {
            "prompt_tokens": n_prompt,
            "completion_tokens": n_reply,
            "total_tokens": n_prompt + n_reply,
            "prompt_tokens_details": {"cached_tokens": n_reused},
        }
        self.totals["timings"] = {
            "cache_n": n_reused,
            **_timing("prompt", n_prompt - n_reused, request.prefill_seconds),
            **_timing("predicted", request.n_drawn - 1, request.decode_seconds),
        }
        if self._cache and self._sequence:
            self._cache.store(self._sequence, self._prompt.tolist() + self._tokens)
        if self._model.verbose:
            llama.llama_perf_context_print(self._engine.runner.ctx)
        issue_warnings()
        return list(self._stops.flush())


def run_together(replies: Sequence[Reply], engine: Engine) -> None:
    """To their ends; `pieces` then gives what they made. Other calls get places between them."""
    unstarted = collections.deque(replies)
    running: list[Request] = []
    try:
        while unstarted or running:
            while unstarted and len(running) < engine.n_parallel:
                running.append(unstarted.popleft().start(is_patient=True))
            engine.wait(lambda: any(request.has_ended for request in running))
            check_cancellation()
            if error := next((request.error for request in running if request.error), None):
                raise error
            running[:] = [request for request in running if not request.has_ended]
    finally:
        for request in running:
            engine.cancel(request)


def _timing(phase: str, n_tokens: int, seconds: float) -> dict[str, float]:
    """In llama-server's words."""
    rate = n_tokens / seconds if seconds else 0.0
    return {f"{phase}_n": n_tokens, f"{phase}_ms": 1000 * seconds, f"{phase}_per_second": rate}

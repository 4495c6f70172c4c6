"""One request, from its prompt's tokens to pieces of text and a reason to finish."""

from __future__ import annotations

import time
import uuid
import warnings
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from llamahybrid._engine.generation import generate, should_stop
from llamahybrid._engine.sampler import Sampler
from llamahybrid._engine.sequence import Floats, Logits, shared_prefix
from llamahybrid._llama_cpp.llama import Llama as Stock
from llamahybrid._native import ffi, issue_warnings, llama
from llamahybrid._replies.request import LoadedModel, ReplyRequest
from llamahybrid._replies.text import Detokenizer, Logprobs, Piece, StopStrings

# Without a template to say where, the next prompt is taken to diverge within this many of the end.
HEADER_TOKENS = 8


class Reply:
    def __init__(
        self,
        model: LoadedModel,
        prompt: Sequence[int],
        request: ReplyRequest,
        *,
        stops: StopStrings | None = None,
        chat: Any = ffi.NULL,
        visible: Container[int] = (),
        marks: Sequence[int] | None = None,
    ) -> None:
        """Checks the request; the model runs in `pieces`."""
        self._model, self._request = model, request
        self._sequence = model.sequence
        self.totals: dict[str, Any] = {}  # usage and timings, once it has finished
        self.prompt = list(prompt)
        self._marks = [len(prompt) - HEADER_TOKENS] if marks is None else marks
        self._version_with_images = self._sequence.version if self._has_images() else None

        self._cache = model.cache if self._version_with_images is None else None

        if (room := (n_ctx := len(model.sequence.tokens)) - len(prompt)) <= 0:
            raise ValueError(f"Requested tokens ({len(prompt)}) exceed context window of {n_ctx}")
        if self.prompt[:2] == [model.weights.token_bos()] * 2:
            message = "Detected duplicate leading BOS token in prompt: it is read as you gave it"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        limit = request.max_tokens
        self.max_tokens = min(int(limit), room) if limit and limit > 0 else room
        self._stops = stops or StopStrings(request.stop)
        self._sampler = Sampler(model.weights, request.sampling, chat)
        self._speculation = model.speculate(self.max_tokens)

        self.header = {
            "id": f"cmpl-{uuid.uuid4()}",
            "created": int(time.time()),
            "model": request.model_name,
        }
        self.tokens: list[int] = []
        self.finish_reason = "length"
        self._detokenizer = Detokenizer(model.detokenize, self.prompt, visible)
        self._n_reused = 0
        self._seconds: list[float] = []  # for each token drawn; the first has the prompt's
        self._since = 0.0
        self._made: list[Piece] | None = None  # if it was decoded with others

    def pieces(self) -> Iterator[Piece]:
        if self._made is not None:
            yield from self._made
            return
        sequence = self._sequence
        if self._version_with_images not in (None, sequence.version):
            raise RuntimeError("another call has taken this stream's images out of the model")
        self._since = time.perf_counter()
        if self._cache:
            self._cache.restore(self.prompt)
        if self._model.verbose:
            llama.llama_perf_context_reset(sequence.ctx)
        for token in generate(
            sequence,
            self.prompt,
            self._sampler,
            self._speculation,
            max_tokens=self.max_tokens,
            marks=self._marks,
        ):
            self._n_reused = self._n_reused if self._seconds else sequence.n_reused
            yield from self._add(token, sequence)
            if self.finish_reason == "stop":
                break
            self._since = time.perf_counter()  # the reader's time is not the model's
        yield from self._finish()

    def start(self, n_reused: int) -> None:
        """With `next_token`, in place of `pieces`, which then gives what they made."""
        self._n_reused, self._since, self._made = n_reused, time.perf_counter(), []

    def next_token(self, logits: Logits) -> int | None:
        assert self._made is not None
        self._made += self._add(token := self._sampler.draw(logits), logits)
        if self.finish_reason != "stop" and len(self.tokens) < self.max_tokens:
            return token
        self._made += self._finish()
        return None

    def _add(self, token: int, logits: Logits) -> list[Piece]:
        self._seconds.append((now := time.perf_counter()) - self._since)
        self._since = now
        ends = llama.llama_vocab_is_eog(self._model.weights.vocab, token)
        if should_stop(self._request.stopping_criteria, logits) or ends:
            self.finish_reason = "stop"
            return []
        self.tokens.append(token)
        logprobs = None if self._request.logprobs is None else self._rank(token, logits.logits())
        pieces = list(self._stops.add(Piece(token, self._detokenizer.add(token), logprobs)))
        if self._stops.found:
            self.finish_reason = "stop"
        return pieces

    def scored_prompt(self) -> list[Piece]:
        """Runs the whole prompt, keeping one batch of logits at a time."""
        prompt, sequence = self.prompt, self._sequence
        logprobs = [Logprobs(self._spell(prompt[0]), None, None)]

        def score(positions: range) -> None:
            followed = (position for position in positions if position + 1 < len(prompt))
            logprobs.extend(self._rank(prompt[at + 1], sequence.logits(at)) for at in followed)

        sequence.rewind(0)
        sequence.extend(prompt, "all", score)
        texts = map(Detokenizer(self._model.detokenize).add, prompt)
        return list(map(Piece, prompt, texts, logprobs))

    def _has_images(self) -> bool:
        n_embedded = self._sequence.embedded_until
        return 0 < n_embedded <= shared_prefix(self._sequence.tokens, self.prompt)

    def _spell(self, token: int) -> bytes:
        return self._model.detokenize([token])

    def _rank(self, token: int, logits: Floats) -> Logprobs:
        logprobs = Stock.logits_to_logprobs(logits)
        count = min(max(int(self._request.logprobs or 0), 0), len(logprobs))
        best = np.argpartition(-logprobs, count - 1)[:count]
        ranked = sorted(best.tolist(), key=lambda other: -logprobs[other])
        top = [(self._spell(other), float(logprobs[other])) for other in ranked]
        return Logprobs(self._spell(token), float(logprobs[token]), top)

    def _finish(self) -> list[Piece]:
        del self._sampler  # it is as large as the vocabulary, and a batch keeps its replies
        n_prompt, n_reply = len(self.prompt), len(self.tokens)
        self.totals["usage"] = {
            "prompt_tokens": n_prompt,
            "completion_tokens": n_reply,
            "total_tokens": n_prompt + n_reply,
            "prompt_tokens_details": {"cached_tokens": self._n_reused},
        }
        first, *later = self._seconds
        self.totals["timings"] = {
            "cache_n": self._n_reused,
            **_timing("prompt", n_prompt - self._n_reused, first),
            **_timing("predicted", len(later), sum(later)),
        }
        if self._cache:
            self._cache.store(self.prompt + self.tokens)
        if self._model.verbose:
            llama.llama_perf_context_print(self._sequence.ctx)
        issue_warnings()
        return list(self._stops.flush())


def _timing(phase: str, n_tokens: int, seconds: float) -> dict[str, float]:
    """In llama-server's words."""
    rate = n_tokens / seconds if seconds else 0.0
    return {f"{phase}_n": n_tokens, f"{phase}_ms": 1000 * seconds, f"{phase}_per_second": rate}

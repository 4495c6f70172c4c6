"""One request, from its prompt's tokens to pieces of text and a reason to finish."""

from __future__ import annotations

import time
import uuid
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from llamahybrid import _generation
from llamahybrid._native import ffi, issue_warnings, llama
from llamahybrid._sequence import Floats, TokenSequence, shared_prefix
from llamahybrid._text import Detokenizer, Logprobs, Piece, StopStrings

# Without a template to say where, the next prompt is taken to diverge within this many of the end.
HEADER_TOKENS = 8


class Reply:
    def __init__(
        self,
        llm: Any,
        prompt: Sequence[int],
        options: Mapping[str, Any],
        *,
        chat: Any = ffi.NULL,
        visible: Container[int] = (),
        marks: Sequence[int] | None = None,
    ) -> None:
        """Checks the request; the model runs in `pieces`. `options` are `create_completion`'s."""
        self._llm, self._options, self._visible = llm, options, visible
        self._sequence: TokenSequence = llm._sequence
        self.prompt = list(prompt)
        self._marks = [len(prompt) - HEADER_TOKENS] if marks is None else marks
        self._version_with_images = self._sequence.version if self._has_images() else None

        if (room := llm.n_ctx() - len(prompt)) <= 0:
            raise ValueError(
                f"Requested tokens ({len(prompt)}) exceed context window of {llm.n_ctx()}"
            )
        if self.prompt[:2] == [llm.token_bos()] * 2:
            message = "Detected duplicate leading BOS token in prompt: it is added for you"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        limit = options["max_tokens"]
        self._max_tokens = min(int(limit), room) if limit and limit > 0 else room
        self._stops = StopStrings(as_list(options["stop"]))
        self._sampler = llm._new_sampler(options, llm._next_seed(options["seed"]), chat)
        self._speculation = llm._new_speculation(options, self._max_tokens)

        self.header = {
            "id": f"cmpl-{uuid.uuid4()}",
            "created": int(time.time()),
            "model": llm.model_path if options["model"] is None else options["model"],
        }
        self.tokens: list[int] = []
        self.finish_reason = "length"
        self.usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": 0,
            "total_tokens": len(prompt),
        }

    def pieces(self) -> Iterator[Piece]:
        llm, sequence = self._llm, self._sequence
        if self._version_with_images not in (None, sequence.version):
            raise RuntimeError("another call has taken this stream's images out of the model")
        self._load_from_cache()
        if llm.verbose:
            llm._ctx.reset_timings()
        detokenizer = Detokenizer(llm.detokenize, self.prompt, self._visible)
        vocab, criteria = llm._model.vocab, self._options.get("stopping_criteria")
        for token in _generation.generate(
            sequence,
            self.prompt,
            self._sampler,
            self._speculation,
            max_tokens=self._max_tokens,
            marks=self._marks,
        ):
            if meets(criteria, sequence) or llama.llama_vocab_is_eog(vocab, token):
                self.finish_reason = "stop"
                break
            self.tokens.append(token)
            logprobs = (
                None if self._options["logprobs"] is None else self._rank(token, sequence.logits())
            )
            yield from self._stops.add(Piece(token, detokenizer.add(token), logprobs))
            if self._stops.found:
                self.finish_reason = "stop"
                break
        self._finish()
        yield from self._stops.flush()

    def scored_prompt(self) -> list[Piece]:
        """Runs the whole prompt, keeping one batch of logits at a time."""
        prompt, sequence = self.prompt, self._sequence
        logprobs = [Logprobs(self._spell(prompt[0]), None, None)]

        def score(positions: range) -> None:
            followed = (position for position in positions if position + 1 < len(prompt))
            logprobs.extend(self._rank(prompt[at + 1], sequence.logits(at)) for at in followed)

        sequence.rewind(0)
        sequence.extend(prompt, "all", score)
        texts = map(Detokenizer(self._llm.detokenize).add, prompt)
        return list(map(Piece, prompt, texts, logprobs))

    def _has_images(self) -> bool:
        n_embedded = self._sequence.embedded_until
        return 0 < n_embedded <= shared_prefix(self._sequence.tokens, self.prompt)

    def _spell(self, token: int) -> str:
        return str(self._llm.detokenize([token]).decode(errors="ignore"))

    def _rank(self, token: int, logits: Floats) -> Logprobs:
        logprobs = self._llm.logits_to_logprobs(logits)
        count = min(max(int(self._options["logprobs"]), 0), len(logprobs))
        best = np.argpartition(-logprobs, count - 1)[:count]
        top: dict[str, float] = {}
        for other in sorted(best.tolist(), key=lambda other: -logprobs[other]):
            top.setdefault(self._spell(other), float(logprobs[other]))
        top[self._spell(token)] = float(logprobs[token])
        return Logprobs(self._spell(token), float(logprobs[token]), top)

    def _load_from_cache(self) -> None:
        if self._llm.cache is None or self._version_with_images is not None:
            return
        try:
            state = self._llm.cache[self.prompt]
        except KeyError:
            return
        cached = shared_prefix(state.input_ids[: state.n_tokens], self.prompt)
        if cached > shared_prefix(self._llm._input_ids, self.prompt):
            self._llm.load_state(state)

    def _finish(self) -> None:
        self.usage["completion_tokens"] += len(self.tokens)
        self.usage["total_tokens"] += len(self.tokens)
        if self._llm.cache is not None and self._version_with_images is None:
            self._llm.cache[self.prompt + self.tokens] = self._llm.save_state()
        if self._llm.verbose:
            self._llm._ctx.print_timings()
        issue_warnings()


def as_list(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop or [])
    if not all(isinstance(each, str) for each in stops):
        raise TypeError(f"stop must be a string or a list of strings, not {stop!r}")
    "".join(stops).encode()  # raises for a lone surrogate, which no reply could match
    return stops


def meets(criteria: Any, sequence: TokenSequence) -> bool:
    if criteria is None:
        return False
    return bool(criteria(sequence.tokens[: sequence.length], sequence.logits().copy()))

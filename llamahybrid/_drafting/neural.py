"""Drafters that were trained on the target's hidden states: MTP, EAGLE-3, DFlash, Gemma 4's assistant."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from llamahybrid._drafting import states
from llamahybrid._drafting.drafter import Proposer
from llamahybrid._drafting.network import MAX_OUTPUTS, Network
from llamahybrid._drafting.source import Source
from llamahybrid._engine import sequence_state
from llamahybrid._engine.runner import Floats, Tokens
from llamahybrid._engine.sequence import TokenSequence
from llamahybrid._engine.sequence_state import WHOLE
from llamahybrid._native import llama


@dataclass
class Setup:
    """What a drafter's sequences share."""

    source: Source
    network: Network
    takes_states: bool = False  # the target's hidden states
    shares_kv_after: int | None = None
    is_in_prompt_cache: bool = False  # its keys and values go wherever the target's do


class Neural(Proposer):
    """A drafter with weights, and the target's states for it."""

    def __init__(self, sequence: TokenSequence, setup: Setup) -> None:
        super().__init__(sequence)
        self.setup, self.network = setup, setup.network
        self._layers, runner = setup.source.target_layers, sequence.runner
        last_width = llama.llama_model_n_embd_out(llama.llama_get_model(runner.ctx))
        width = sum(last_width if each < 0 else setup.source.target.width for each in self._layers)
        self.states = states.RecentStates(width, runner.n_batch)

    def start_afresh(self) -> None:
        """Forgets what it has made of the text so far."""

    def decoded(self, position: int, tokens: Tokens, first_row: int) -> None:
        if self.setup.takes_states:
            rows = states.of_last_batch(
                self.sequence.runner.ctx, self._layers, first_row, len(tokens)
            )
            self.states.put(position, rows)

    def rewound(self, position: int) -> None:
        self.states.forget_from(position)

    def restored(self) -> None:
        self.states.known = range(self.sequence.length, self.sequence.length)

    def save(self) -> Any:
        end = self.sequence.length
        start = max(min(self.states.known.start, end), min(self.first_state_needed(), end - 1))
        return {"start": start, "states": self.states.get(start, end)}

    def load(self, saved: Any) -> None:
        if self.setup.takes_states:
            self.states.put(saved["start"], saved["states"])

    def first_state_needed(self) -> int:
        return self.sequence.length - 1

    def run(self, position: int, tokens: Any, rows: Floats | None, **options: bool) -> None:
        self.network.run(self.sequence.id, position, tokens, rows, **options)


class Assistant(Neural):
    """It has no memory of its own, and so drafts every token at the same position."""

    def propose(self, source: Source, token: int, length: int) -> list[int]:
        position, draft = self.sequence.length, [token]
        state = self.states.get(position - 1, position)
        for _ in range(length):
            self.run(position, draft[-1:], state, outputs=True)
            draft += self.network.choices()
            state = self.network.states(1)
        return draft[1:]


class WithKvCache(Neural):
    """Its own KV cache has an entry for each of the target's positions.

    It prefills them when it is asked for a draft, or before their states leave the ring.
    """

    lag = 1  # entry p holds the target's state at p - lag
    offset = 0  # and stands at p + offset in the drafter's memory

    def __init__(self, sequence: TokenSequence, setup: Setup) -> None:
        super().__init__(sequence, setup)
        self._n_prefilled = 0  # the entries before this are right
        self._newest = (-1, -1)  # position and token of an entry made ahead of the target

    def start_afresh(self) -> None:
        self._n_prefilled = 0
        self.network.cut(self.sequence.id, 0)

    def decoded(self, position: int, tokens: Tokens, first_row: int) -> None:
        if self._newest != (position, tokens[0]):
            self._n_prefilled = min(self._n_prefilled, position)
        self._newest = (-1, -1)
        if self.in_use and position + len(tokens) - self._n_prefilled >= self.states.capacity:
            self.prefill(position)
        super().decoded(position, tokens, first_row)

    def rewound(self, position: int) -> None:
        super().rewound(position)
        self._n_prefilled, self._newest = min(self._n_prefilled, position), (-1, -1)

    def flush(self) -> None:
        if self.setup.is_in_prompt_cache:
            self.prefill(self.sequence.length, leave=0 if self.in_use else self.sequence.length)

    def restored(self) -> None:
        super().restored()
        if self.setup.is_in_prompt_cache and (n_held := self.network.length(self.sequence.id)):
            self._n_prefilled = min(self.sequence.length, n_held - self.offset)

    def first_state_needed(self) -> int:
        return self._n_prefilled - self.lag

    def save(self) -> Any:
        memory = sequence_state.read(self.network.ctx, self.sequence.id, WHOLE)
        done = min(self._n_prefilled, self.sequence.length)
        return super().save() | {"done": done, "memory": memory}

    def load(self, saved: Any) -> None:
        super().load(saved)
        loaded = sequence_state.write(self.network.ctx, self.sequence.id, WHOLE, saved["memory"])
        self._n_prefilled = saved["done"] if loaded else 0

    def prefill(self, end: int, leave: int = 0) -> int:
        """Makes the entries before `end`, unless at most `leave` are missing. Returns where they stop."""
        start = max(self._n_prefilled, -self.offset)
        if self.setup.takes_states and start < self.states.known.start:
            start, self._n_prefilled = self.states.known.start, 0  # it goes on from what is known
        if not self.network.cut(self.sequence.id, self._n_prefilled + self.offset):
            raise RuntimeError("the drafter cannot take back its draft")
        if end - start <= leave:
            return start
        for first in range(start, end, self.network.n_batch):
            tokens = self.sequence.tokens[first : min(first + self.network.n_batch, end)]
            self.add_entries(first, tokens, outputs=False)
        self._n_prefilled = end
        return end

    def add_entries(self, first: int, tokens: Tokens, *, outputs: bool) -> None:
        rows = self.project(self.states.get(first - self.lag, first - self.lag + len(tokens)))
        self.run(first + self.offset, tokens, rows, outputs=outputs)

    def project(self, rows: Floats) -> Floats:
        return rows

    def propose(self, source: Source, token: int, length: int) -> list[int]:
        end = self.sequence.length
        # The last draft's accepted tokens share a batch with this one's first.
        first = self.prefill(end, leave=MAX_OUTPUTS // 4)
        tokens = np.append(self.sequence.tokens[first:end], np.intc(token))
        self.add_entries(first, tokens, outputs=True)
        self._n_prefilled, self._newest = end + 1, (end, token)
        draft, n_outputs = self.network.choices(), end + 1 - first
        while len(draft) < length:
            state = self.network.states(n_outputs)[-1:]
            self.run(end + len(draft) + self.offset, draft[-1:], state, outputs=True)
            draft, n_outputs = draft + self.network.choices(), 1
        return draft


class Mtp(WithKvCache):
    pass


class Eagle3(WithKvCache):
    offset = -1

    def project(self, rows: Floats) -> Floats:
        # Any free position will do.
        self.run(self.network.length(self.sequence.id), None, rows, outputs=True, encode=True)
        return self.network.states(len(rows))


class DFlash(WithKvCache):
    """Its entries are states alone, and it fills a whole block of masks in one pass."""

    lag = 0

    def add_entries(self, first: int, tokens: Tokens, *, outputs: bool) -> None:
        self.run(first, None, self.states.get(first, first + len(tokens)), outputs=False)

    def propose(self, source: Source, token: int, length: int) -> list[int]:
        self.prefill(self.sequence.length)
        mask = source.facts.metadata["tokenizer.ggml.mask_token_id"]
        self.run(self.sequence.length, [token] + [mask] * length, None, outputs=True)
        return self.network.choices()[1:]

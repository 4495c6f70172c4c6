"""Saving a sequence as llama-cpp-python's `LlamaState`, and loading it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from llamahybrid._compat.state_origin import is_known_to_match
from llamahybrid._drafting.drafters import Drafters
from llamahybrid._engine import sequence_state
from llamahybrid._engine.engine import Engine
from llamahybrid._engine.own_sequence import OwnSequence
from llamahybrid._engine.runner import shared_prefix
from llamahybrid._engine.sequence import TokenSequence
from llamahybrid._engine.sequence_state import CHECKPOINT, byte_pointer
from llamahybrid._llama_cpp.llama import Llama as Stock
from llamahybrid._llama_cpp.llama import LlamaState
from llamahybrid._native import lib, llama, with_native_errors

TRIED_TOKENS = 64
ROUNDING = 0.002  # of the logits' size


class SavedStates:
    """A state is all of llama.cpp's memory, so other sequences leave it while one is saved or loaded."""

    def __init__(
        self, engine: Engine, own: OwnSequence, drafters: Drafters, origin: dict[str, Any]
    ) -> None:
        self.engine, self.own, self._drafters, self._origin = engine, own, drafters, origin

    def save(self, seed: int) -> Any:
        # After a mere `reset` or `load_state`, the call in between may have run on another thread.
        sequence = self.own.visit(None if self.own.has_run_tokens else self.engine.scheduler.latest)
        self.engine.empty_context(but=[sequence])
        checkpoint, ctx = None, sequence.runner.ctx
        if sequence.runner.has_memory:
            sequence.extend([], "last")
            checkpoint = sequence.newest_checkpoint()
        data = np.empty(llama.llama_state_get_size(ctx), np.uint8)
        size = llama.llama_state_get_data(ctx, byte_pointer(data), data.size)
        no_scores = np.empty((0, sequence.runner.n_vocab), np.float32)
        scores = no_scores if sequence.scores is None else sequence.scores[: sequence.length].copy()
        state = LlamaState(
            sequence.tokens.copy(), scores, sequence.length, data[:size].tobytes(), size, seed
        )
        # Plain values, as users pickle states. Without a checkpoint, a chat's next turn would start again.
        state.checkpoints = [checkpoint] if checkpoint else []
        state.images = sequence.images.start, sequence.images.stop
        state.drafters, state.origin = self._drafters.save(sequence), dict(self._origin)
        return state

    def load(self, state: Any, *, may_hold_images: bool) -> None:
        # An image has no tokens by which a state could be tried, or made again.
        is_own = self.is_own(state, trust_unnamed=may_hold_images)
        sequence = self._emptied()
        if not is_own:  # this is slower, and right whichever model saved it
            sequence.extend(state.input_ids[: state.n_tokens], "last")
            return
        _load_memory(sequence, state)
        images = getattr(state, "images", (0, state.n_tokens * may_hold_images))
        sequence.adopt(state.input_ids[: state.n_tokens], range(*images))
        for position, checkpoint in getattr(state, "checkpoints", []):
            sequence.add_checkpoint(position, checkpoint)
        sequence.set_scores(state.scores)
        self._drafters.load(sequence, getattr(state, "drafters", {}))

    def is_own(self, state: Any, *, trust_unnamed: bool = False) -> bool:
        """Raises for a state that cannot be used. False for one of unknown origin that may be wrong."""
        is_named = is_known_to_match(getattr(state, "origin", {}), self._origin)
        if state.n_tokens > (n_ctx := self.engine.runner.n_ctx):
            raise ValueError(f"the state has {state.n_tokens} tokens, and n_ctx is {n_ctx}")
        return is_named or trust_unnamed or _agrees_with_model(self._emptied(), state)

    def _emptied(self) -> TokenSequence:
        (sequence := self.own.claim(afresh=True)).store()
        self.engine.empty_context(but=[sequence])
        sequence.rewind(0)
        return sequence


def _load_memory(sequence: TokenSequence, state: Any) -> None:
    data, ctx = np.frombuffer(state.llama_state, np.uint8), sequence.runner.ctx
    with with_native_errors(RuntimeError):
        if llama.llama_state_set_data(ctx, byte_pointer(data), data.size) != data.size:
            llama.llama_memory_clear(sequence.runner.memory, True)
            raise RuntimeError("Failed to set llama state data")


def _agrees_with_model(sequence: TokenSequence, state: Any) -> bool:
    """For a state of unknown origin: whether its first keys and values give this model's own logits."""
    # Quantised weights round alike only in batches of one size, and a long prompt began with a full one.
    runner = sequence.runner
    n_tried = runner.n_batch + 1 if state.n_tokens > runner.n_batch else TRIED_TOKENS
    start = state.input_ids[: min(state.n_tokens, n_tried)]
    if len(start) < 2 or llama.llama_model_is_recurrent(llama.llama_get_model(runner.ctx)):
        return False  # there are none to try
    sequence.extend(start[:-1], "none")
    before_last = sequence_state.read(runner.ctx, sequence.id, CHECKPOINT)
    sequence.extend(start[-1:], "last")
    expected = sequence.logits().copy()

    sequence.rewind(0)
    try:
        _load_memory(sequence, state)
        if lib.lh_checkpoint_size(runner.pointer):  # in place of what cannot be rewound
            sequence_state.write(runner.ctx, sequence.id, CHECKPOINT, before_last)
        is_cut = llama.llama_memory_seq_rm(runner.memory, sequence.id, len(start) - 1, -1)
        sequence.adopt(start[:-1])
        if not (is_cut and sequence.is_intact()):
            return False
        sequence.extend(start[-1:], "last")
        error = np.linalg.norm(sequence.logits() - expected)
        return bool(error < ROUNDING * np.linalg.norm(expected))
    finally:
        sequence.rewind(0)  # or the next prompt would reuse what may be another model's


class CachedStates:
    """The `LlamaCache` that a program has set. A program may have wrapped `save_state` and `load_state` too."""

    def __init__(self, llm: Stock, states: SavedStates) -> None:
        self._llm, self._cache, self._states = llm, llm.cache, states

    def restore(self, prompt: Sequence[int]) -> None:
        try:
            state = self._cache[prompt]
        except KeyError:
            return
        cached = shared_prefix(state.input_ids[: state.n_tokens], prompt)
        if (
            cached > shared_prefix(self._llm._input_ids, prompt)
            and not self._states.own.is_anothers
        ):
            with contextlib.suppress(ValueError, RuntimeError):  # it is another model's: a miss
                if self._states.is_own(state):
                    seed = self._llm._seed  # the state's would repeat an earlier reply's draws
                    self._llm.load_state(state)
                    self._llm.set_seed(seed)

    def store(self, sequence: TokenSequence, tokens: Sequence[int]) -> None:
        if (
            sequence.n_shared(np.array(tokens, np.intc)) >= len(tokens) - 1
        ):  # no call has taken it since
            self._states.engine.scheduler.latest = sequence
            self._cache[tokens] = self._llm.save_state()

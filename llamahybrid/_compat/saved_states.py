"""Saving a sequence as llama-cpp-python's `LlamaState`, and loading it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from llamahybrid._engine.checkpoints import Checkpoint, byte_pointer
from llamahybrid._engine.sequence import TokenSequence, shared_prefix
from llamahybrid._llama_cpp.llama import Llama as Stock
from llamahybrid._llama_cpp.llama import LlamaState
from llamahybrid._native import llama, with_native_errors

TRIED_TOKENS = 64
ROUNDING = 0.002  # of the logits' size


def save(sequence: TokenSequence, seed: int) -> Any:
    if sequence.length:
        sequence.sync_memory()
    data = np.empty(llama.llama_state_get_size(sequence.ctx), np.uint8)
    size = llama.llama_state_get_data(sequence.ctx, byte_pointer(data), data.size)
    no_scores = np.empty((0, sequence.n_vocab), np.float32)
    scores = no_scores if sequence.scores is None else sequence.scores[: sequence.length].copy()
    state = LlamaState(
        sequence.tokens.copy(), scores, sequence.length, data[:size].tobytes(), size, seed
    )
    # Plain values, as users pickle states. Without it, the next turn of a chat would start again.
    state.checkpoints = [(kept.position, kept.data) for kept in sequence.checkpoints.kept[-1:]]
    return state


def load(sequence: TokenSequence, state: Any) -> None:
    _load_memory(sequence, state)
    sequence.checkpoints.kept = [Checkpoint(*kept) for kept in getattr(state, "checkpoints", [])]
    if sequence.scores is not None and len(state.scores) == state.n_tokens:
        sequence.scores[: state.n_tokens] = state.scores
    else:
        sequence.scores = None


def _load_memory(sequence: TokenSequence, state: Any) -> None:
    sequence.rewind(0)
    data = np.frombuffer(state.llama_state, np.uint8)
    with with_native_errors(RuntimeError):
        if llama.llama_state_set_data(sequence.ctx, byte_pointer(data), data.size) != data.size:
            sequence.rewind(0)
            raise RuntimeError("Failed to set llama state data")
    sequence.tokens[: state.n_tokens] = state.input_ids[: state.n_tokens]
    sequence.length = state.n_tokens


def agrees_with_model(sequence: TokenSequence, state: Any) -> bool:
    """For a state of unknown origin: whether its first keys and values give this model's own logits."""
    # Quantised weights round alike only in batches of one size, and a long prompt began with a full one.
    n_tried = sequence.n_batch + 1 if state.n_tokens > sequence.n_batch else TRIED_TOKENS
    start = state.input_ids[: min(state.n_tokens, n_tried)]
    if len(start) < 2 or llama.llama_model_is_recurrent(llama.llama_get_model(sequence.ctx)):
        return False  # there are none to try
    sequence.rewind(0)
    sequence.extend(start[:-1], "none")
    before_last = Checkpoint.take(sequence.ctx, sequence.length)
    sequence.extend(start[-1:], "last")
    expected = sequence.logits().copy()

    try:
        _load_memory(sequence, state)
        sequence.checkpoints.kept = [before_last]  # in place of what cannot be wound back
        sequence.rewind(before_last.position)
        if sequence.length != before_last.position:
            return False
        sequence.extend(start[-1:], "last")
        error = np.linalg.norm(sequence.logits() - expected)
        return bool(error < ROUNDING * np.linalg.norm(expected))
    finally:
        sequence.rewind(0)  # or the next prompt would reuse what may be another model's


class CachedStates:
    """The `LlamaCache` that a program has set."""

    def __init__(self, llm: Stock) -> None:
        self._llm, self._cache = llm, llm.cache

    def restore(self, prompt: Sequence[int]) -> None:
        try:
            state = self._cache[prompt]
        except KeyError:
            return
        cached = shared_prefix(state.input_ids[: state.n_tokens], prompt)
        if cached > shared_prefix(self._llm._input_ids, prompt):
            with contextlib.suppress(ValueError, RuntimeError):  # it is another model's: a miss
                if self._llm._is_own(state):
                    seed = self._llm._seed  # the state's would repeat an earlier reply's draws
                    self._llm.load_state(state)  # which a program may have wrapped
                    self._llm.set_seed(seed)

    def store(self, tokens: Sequence[int]) -> None:
        self._cache[tokens] = self._llm.save_state()

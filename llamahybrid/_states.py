"""Saving a sequence as llama-cpp-python's `LlamaState`, and loading it."""

from __future__ import annotations

from typing import Any

import numpy as np

from llamahybrid._checkpoints import Checkpoint, byte_pointer
from llamahybrid._llama_cpp.llama import LlamaState
from llamahybrid._native import explaining, llama
from llamahybrid._sequence import TokenSequence


def save(sequence: TokenSequence, seed: int) -> Any:
    if sequence.length:
        sequence.settle()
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
    if state.n_tokens > len(sequence.tokens):
        raise ValueError(
            f"the state has {state.n_tokens} tokens, and n_ctx is {len(sequence.tokens)}"
        )
    sequence.rewind(0)
    data = np.frombuffer(state.llama_state, np.uint8)
    with explaining(RuntimeError):
        if llama.llama_state_set_data(sequence.ctx, byte_pointer(data), data.size) != data.size:
            sequence.rewind(0)
            raise RuntimeError("Failed to set llama state data")
    sequence.tokens[: state.n_tokens] = state.input_ids[: state.n_tokens]
    sequence.length = state.n_tokens
    sequence.checkpoints.kept = [Checkpoint(*kept) for kept in getattr(state, "checkpoints", [])]
    if sequence.scores is not None and len(state.scores) == state.n_tokens:
        sequence.scores[: state.n_tokens] = state.scores
    else:
        sequence.scores = None

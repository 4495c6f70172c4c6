"""The target's hidden states at its latest positions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from llamahybrid._engine.runner import Floats
from llamahybrid._formats.gguf_facts import ModelFacts
from llamahybrid._native import as_pointer, lib, llama

SPARE_ROWS = 512


def exposes(ctx: Any, layers: Sequence[int]) -> bool:
    return all(
        lib.lh_exposes_state(as_pointer("struct llama_context", ctx), layer) for layer in layers
    )


def ask_for(ctx: Any, facts: ModelFacts, layers: Sequence[int]) -> None:
    """For the inputs of these layers; -1 is the state after the last."""
    if not exposes(ctx, layers):
        wanted = "its last hidden state" if -1 in layers else "its layers' inputs"
        raise ValueError(
            f"the {facts.architecture} architecture does not expose {wanted}, which the drafter needs"
        )
    for layer in layers:
        if layer < 0:
            llama.llama_set_embeddings_nextn(ctx, True, False)
        else:
            llama.llama_set_embeddings_layer_inp(ctx, layer, True)


def of_last_batch(ctx: Any, layers: Sequence[int], first_row: int, count: int) -> Floats:
    """[count, the layers side by side]"""
    model, parts = llama.llama_get_model(ctx), []
    for layer in layers:
        width = (
            llama.llama_model_n_embd_out(model) if layer < 0 else llama.llama_model_n_embd(model)
        )
        rows = (
            llama.llama_get_embeddings_nextn(ctx)
            if layer < 0
            else llama.llama_get_embeddings_layer_inp(ctx, layer)
        )
        parts.append(np.ctypeslib.as_array(rows, (first_row + count, width))[first_row:])
    return np.concatenate(parts, axis=1)


class RecentStates:
    """A ring. A position that it does not know reads as zeros."""

    def __init__(self, width: int, n_batch: int) -> None:
        self._width, self.capacity = width, n_batch + SPARE_ROWS
        self.known = range(0)

    @functools.cached_property
    def _rows(self) -> Floats:
        """Only a sequence that is used takes this memory."""
        return np.zeros((self.capacity, self._width), np.float32)

    def put(self, position: int, rows: Floats) -> None:
        end = position + len(rows)
        start = self.known.start if self.known.start <= position <= self.known.stop else position
        self._rows[np.arange(position, end) % self.capacity] = rows
        self.known = range(max(start, end - self.capacity), end)

    def forget_from(self, position: int) -> None:
        self.known = range(min(self.known.start, position), min(self.known.stop, position))

    def get(self, start: int, end: int) -> Floats:
        positions = np.arange(start, end)
        rows: Floats = self._rows[positions % self.capacity]
        rows[(positions < self.known.start) | (positions >= self.known.stop)] = 0
        return rows

"""A smaller model with the same vocabulary, as the drafter."""

from __future__ import annotations

import struct

import numpy as np

from llamahybrid._drafting.neural import Neural, Setup
from llamahybrid._drafting.source import Source
from llamahybrid._engine import sequence_state
from llamahybrid._engine.runner import Floats, Tokens, shared_prefix
from llamahybrid._engine.sequence import TokenSequence
from llamahybrid._engine.sequence_state import CHECKPOINT, WHOLE, Bytes
from llamahybrid._formats.tensor_data import row_bytes
from llamahybrid._native import ffi, lib

WORTH_COPYING = 1 / 16  # the share of the text that must be new, as the copy is of all of it


class SmallerModel(Neural):
    def __init__(self, sequence: TokenSequence, setup: Setup) -> None:
        super().__init__(sequence, setup)
        self._facts = setup.source.facts
        self._held: Tokens = np.zeros(0, np.intc)  # in its own memory
        self._before_draft: tuple[int, Bytes] | None = None  # if it is recurrent

    def start_afresh(self) -> None:
        self._rewind(0)

    def rewound(self, position: int) -> None:
        super().rewound(position)
        if self.setup.is_in_prompt_cache:  # which has cut its memory too
            self._held = self._held[:position]

    def flush(self) -> None:
        if self.setup.is_in_prompt_cache:
            self._rewind(shared_prefix(self._held, self.sequence.tokens[: self.sequence.length]))

    def restored(self) -> None:
        super().restored()
        if self.setup.is_in_prompt_cache:
            self._held = self.sequence.tokens[: self.network.length(self.sequence.id)].copy()

    def propose(self, source: Source, token: int, length: int) -> list[int]:
        history = np.minimum(self.history(token), self._facts.n_vocab - 1)
        position, shares_after = len(history) - 1, self.setup.shares_kv_after
        shared = min(shared_prefix(self._held, history), position)
        is_far_behind = position - shared > max(2, position * WORTH_COPYING)
        is_text = self.sequence.tokens[:position].min(initial=0) >= 0  # so a cell is a position
        if shares_after is not None and position > shares_after and is_far_behind and is_text:
            self._take_targets_memory(history[:position])
        else:
            self._rewind(shared)
        if position - len(self._held) > length + 1:
            self._extend(history[len(self._held) : position], outputs=False)
        self._extend(history[len(self._held) :], outputs=True)
        if self._facts.recurrent:
            state = sequence_state.read(self.network.ctx, self.sequence.id, CHECKPOINT)
            self._before_draft = len(self._held), state
        draft = self.network.choices()
        while len(draft) < length:
            self._extend(np.array(draft[-1:], np.intc), outputs=True)
            draft += self.network.choices()
        return draft

    def _rewind(self, position: int) -> None:
        """To there or, if it is recurrent, to before its last draft or to the start."""
        number = self.sequence.id
        if not self.network.cut(number, position):
            saved_at, state = self._before_draft or (0, None)
            is_restored = (
                state is not None
                and saved_at <= position
                and sequence_state.write(self.network.ctx, number, CHECKPOINT, state)
            )
            self.network.cut(number, position := saved_at if is_restored else 0)
        self._held, self._before_draft = self._held[:position], None

    def _extend(self, tokens: Tokens, *, outputs: bool) -> None:
        for start in range(0, len(tokens), self.network.n_batch):
            batch, position = tokens[start : start + self.network.n_batch], len(self._held)
            rows = self._with_activations(position, batch)
            self.run(position, batch if rows is None else None, rows, outputs=outputs)
            self._held = np.append(self._held, batch)

    def _with_activations(self, position: int, tokens: Tokens) -> Floats | None:
        """Each token's embedding plus the target's state before it: cut or padded, at the same size."""
        if not self.setup.takes_states:
            return None
        rows = np.empty((len(tokens), self._facts.width), np.float32)
        ids = ffi.from_buffer("int32_t[]", tokens)
        if not lib.lh_read_embeddings(
            self.network.model.pointer, ids, len(tokens), ffi.from_buffer("float[]", rows)
        ):
            raise RuntimeError("cannot read the drafter's embeddings")
        fitted = self.states.get(position - 1, position - 1 + len(tokens))[:, : rows.shape[1]]
        sizes = [np.linalg.norm(each, axis=1, keepdims=True) for each in (rows, fitted)]
        rows[:, : fitted.shape[1]] += fitted * (sizes[0] / np.maximum(sizes[1], 1e-20))
        return rows

    def _take_targets_memory(self, tokens: Tokens) -> None:
        """llama.cpp's saved memory ends with a header, each layer's keys, then each layer's values."""
        data = sequence_state.read(self.sequence.runner.ctx, self.sequence.id, WHOLE)
        params, target = self.network.context.params, self.setup.source.target
        n_theirs, n_ours = target.n_layer, self._facts.n_layer
        key_width, value_width = target.kv_widths or (0, 0)
        key_bytes = 12 + len(tokens) * row_bytes(params.type_k, key_width)
        value_bytes = 12 + len(tokens) * row_bytes(params.type_v, value_width)
        values = len(data) - n_theirs * value_bytes
        keys = values - n_theirs * key_bytes
        cut = np.concatenate(
            [data[: keys + n_ours * key_bytes], data[values : values + n_ours * value_bytes]]
        )
        struct.pack_into("<I", cut.data, keys - 12, n_ours)
        self._rewind(0)
        if not sequence_state.write(self.network.ctx, self.sequence.id, WHOLE, cut):
            self.network.make_room(self.sequence.id)
            if not sequence_state.write(self.network.ctx, self.sequence.id, WHOLE, cut):
                raise RuntimeError(
                    "the drafter cannot take the model's keys and values: set mtp_shared_kv_prompt_threshold=None"
                )
        self._held = tokens

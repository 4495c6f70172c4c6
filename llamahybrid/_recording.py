"""Runs text through a model to record its routing. It needs no GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from llamahybrid._files import StrPath
from llamahybrid._gguf import read_facts
from llamahybrid._llama import Llama
from llamahybrid._native import as_pointer, ffi, lib
from llamahybrid._routing import Routing

BATCH = 128  # every token asks for logits, or the last layer would skip it


class Recorder(Llama):
    def __init__(self, model_path: StrPath, **arguments: Any) -> None:
        self._facts = read_facts(model_path)
        if not self._facts.number("expert_count"):
            raise ValueError(f"{model_path} is a dense model: it has no experts")
        self._record = ffi.new("struct lh_routing *")
        super().__init__(model_path, n_batch=BATCH, logits_all=True, draft=None, **arguments)

    def _prepare_context(self, params: Any) -> None:
        lib.lh_record_routing(as_pointer("struct llama_context_params", params), self._record)

    def routing_of(self, tokens: Sequence[int]) -> Routing:
        """Starts afresh whenever the context is full."""
        shape = (
            self._facts.number("block_count"),
            len(tokens),
            self._facts.number("expert_used_count"),
        )
        routing = Routing(np.full(shape, -1, np.int32), self._facts.number("expert_count"))
        self._record[0] = routing.as_struct()[0]
        self._record.n_noted = n_noted = ffi.new("int32_t[]", shape[0])
        try:
            for start in range(0, len(tokens), BATCH):
                if start == 0 or self.n_tokens + BATCH > self.n_ctx():
                    self.reset()
                self.eval(tokens[start : start + BATCH])
        finally:
            self._record.n_layer = 0
            del n_noted
        return routing

"""The prompt cache. Its policy is in csrc/prompt_cache, where the server calls it too."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llamahybrid._engine.runner import Runner, Tokens
from llamahybrid._engine.sequence_state import Bytes
from llamahybrid._native import as_pointer, ffi, lib, with_native_errors

CONTEXTS_OWN = -1  # as the number of adapters


class Text(NamedTuple):
    """See `lh_sequence`."""

    sequence: int
    tokens: Tokens
    adapters: int

    def as_struct(self) -> tuple[Any, ...]:
        """It points into `tokens`."""
        pointer = ffi.cast("int32_t *", self.tokens.ctypes.data)
        return self.sequence, pointer, len(self.tokens), self.adapters

    def as_pointer(self) -> Any:
        return ffi.new("struct lh_sequence *", self.as_struct())


class PromptCache:
    def __init__(
        self, runner: Runner, drafter_ctx: Any = None, folder: Path | None = None, weights: str = ""
    ) -> None:
        """With a `folder`, it lasts across restarts, for the model that `weights` names."""
        self._runner, self.is_on_disk = runner, folder is not None
        self._handle = ffi.NULL
        if runner.has_memory:
            drafter = as_pointer("struct llama_context", drafter_ctx or 0)
            with with_native_errors(RuntimeError):
                self._handle = lib.lh_new_prompt_cache(
                    runner.pointer, drafter, os.fsencode(folder or ""), weights.encode()
                )
                if not self._handle:
                    raise RuntimeError("cannot make the prompt cache")
        self.keeps_drafter = bool(self._handle and lib.lh_keeps_drafter(self._handle))

    def close(self) -> None:
        """Before the context closes."""
        handle, self._handle = self._handle, ffi.NULL
        lib.lh_free_prompt_cache(handle)

    @property
    def _open(self) -> Any:
        self._runner.memory  # noqa: B018  (it raises if there is none, or none any more)
        return self._handle

    @property
    def ram_bytes(self) -> int:
        return int(lib.lh_prompt_cache_size(self._open))

    def adapters(self) -> int:
        """Those in force now: a program may change them through llama.cpp's own functions."""
        return int(lib.lh_hash_adapters(self._runner.pointer, ffi.NULL, ffi.NULL, CONTEXTS_OWN))

    def respelled(self, prompt: Tokens, parser: Any = ffi.NULL) -> Tokens:
        text = Text(0, prompt, self.adapters())
        found = lib.lh_respell_replies(self._open, text.as_pointer(), parser)
        return np.frombuffer(ffi.buffer(found.tokens, 4 * found.n_tokens), np.intc).copy()

    def begin(self, held: Text, prompt: Text, most: int, others: Sequence[Text]) -> int:
        structs = [each.as_struct() for each in others]
        return self._call(
            lib.lh_begin_prompt, held, prompt.as_pointer(), most, structs, len(structs)
        )

    def rewind(self, text: Text) -> int:
        return self._call(lib.lh_rewind, text)

    def next_checkpoint(self, sequence: int, position: int) -> int:
        return int(lib.lh_next_checkpoint(self._open, sequence, position))

    def expect_fork(self, sequence: int, position: int) -> None:
        lib.lh_expect_fork(self._open, sequence, position)

    def prefilled(self, held: Text) -> None:
        self._call(lib.lh_prefilled, held)

    def replied(self, text: Text, n_prompt: int) -> None:
        self._call(lib.lh_replied, text, n_prompt)

    def store(self, held: Text) -> None:
        self._call(lib.lh_store_sequence, held)

    def flush(self, held: Text) -> None:
        self._call(lib.lh_flush_sequence, held)

    def clear(self) -> None:
        lib.lh_clear_prompt_cache(self._open)

    def newest_checkpoint(self, text: Text) -> tuple[int, Bytes] | None:
        found = lib.lh_newest_checkpoint(self._open, text.as_pointer())
        if not found.state:
            return None
        return found.position, np.frombuffer(ffi.buffer(found.state, found.size), np.uint8).copy()

    def add_checkpoint(self, text: Text, state: Bytes) -> None:
        self._call(lib.lh_add_checkpoint, text, ffi.from_buffer("uint8_t[]", state), state.size)

    def _call(self, function: Any, text: Text, *arguments: Any) -> int:
        with with_native_errors(RuntimeError):
            result = function(self._open, text.as_pointer(), *arguments)
            if result is False or result < 0:
                raise RuntimeError("the prompt cache has failed")
        return int(result)

"""llama-cpp-python's model wrapper, without the ways in which it loses text or ends the process."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable
from typing import Any

from llamahybrid._llama_cpp import _internals
from llamahybrid._native import as_pointer, ffi, lib, llama

CLOSED = "the model has been closed"


class Model(_internals.LlamaModel):  # type: ignore[misc]
    def __init__(
        self, path: str, params: Any, options: Any = ffi.NULL, *, keeps: object = None
    ) -> None:
        """`options` points to an `lh_options`, and `keeps` is memory that `params` points into."""
        self._options, self._kept = options, keeps
        self._lock = (
            threading.RLock()
        )  # tokenizing takes no other lock, and must not race with close()
        self.model = None
        # Told to be quiet, it would silence the whole process's stderr.
        super().__init__(path_model=path, params=params, verbose=True)

    def _load_from_file(self, path: bytes, params: Any) -> int | None:
        paths, options, self._options = [ffi.new("char[]", path)], self._options, None
        model = lib.lh_load_model(
            paths, 1, as_pointer("struct llama_model_params", params), options
        )
        return int(ffi.cast("uintptr_t", model)) or None

    @property
    def vocab(self) -> Any:
        return llama.llama_model_get_vocab(self._open())

    @vocab.setter
    def vocab(self, _: Any) -> None:
        pass

    @property
    def pointer(self) -> Any:
        return as_pointer("struct llama_model", self._open())

    def _open(self) -> Any:
        if self.model is None:
            raise RuntimeError(CLOSED)
        return self.model

    def close(self) -> None:
        with self._lock:
            super().close()

    def tokenize(self, text: bytes, add_bos: bool, special: bool) -> list[int]:
        if not isinstance(text, bytes):
            raise TypeError(f"tokenize takes bytes, not {type(text).__name__}: encode the text")
        with self._lock:
            size = -(len(text) + 8)
            while size < 0:  # the answer to too small a buffer is minus the size needed
                tokens = (llama.llama_token * -size)()
                size = llama.llama_tokenize(
                    self.vocab, text, len(text), tokens, len(tokens), add_bos, special
                )
            return list(tokens[:size])

    def token_to_piece(self, token: int, special: bool = False) -> bytes:
        with self._lock:
            if not 0 <= token < self.n_vocab():
                raise ValueError(f"{token} is not a token: the vocabulary has {self.n_vocab()}")
            size = -32
            while size < 0:
                buffer = ctypes.create_string_buffer(-size)
                size = llama.llama_token_to_piece(
                    self.vocab, int(token), buffer, len(buffer), 0, special
                )
            return buffer.raw[:size]

    def detokenize(self, tokens: Iterable[int], special: bool = False) -> bytes:
        tokens = list(tokens)
        text = b"".join(self.token_to_piece(token, special) for token in tokens)
        return text.removeprefix(b" ") if tokens[:1] == [self.token_bos()] else text

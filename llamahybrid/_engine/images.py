"""Images in a prompt, through llama.cpp's mtmd. One is encoded only when a prefill reaches it."""

from __future__ import annotations

import collections
import ctypes
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from llamahybrid._engine.runner import Floats, Runner, Tokens
from llamahybrid._llama_cpp import mtmd_cpp as mtmd
from llamahybrid._native import llama, with_native_errors

MEDIA_MARKER = "<__media__>"  # csrc/chat/markers.cpp keeps it as text in what users write


class Pixels(NamedTuple):
    width: int
    height: int
    rgb: bytes


class Prompt(NamedTuple):
    """Each position of an image has a negative token. An image may be several tiles, with text between them."""

    tokens: Sequence[int]
    tiles: Sequence[Tile] = ()

    @property
    def n_tokens(self) -> int:
        """As the KV cache and `usage` count them."""
        return len(self.tokens) + sum(tile.n_extra_cells for tile in self.tiles)


class _Chunks:
    def __init__(self) -> None:
        self.handle = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, self.handle)


class Tile:
    """An image, or a part of one, that is encoded at once."""

    def __init__(self, encoder: Encoder, chunks: _Chunks, chunk: Any) -> None:
        self._encoder, self._owner, self._chunk = encoder, chunks, chunk
        self.n_cells: int = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        self.n_positions: int = mtmd.mtmd_input_chunk_get_n_pos(chunk)
        self.n_extra_cells = self.n_cells - self.n_positions  # under M-RoPE
        self._embeddings: Floats | None = None  # kept only while the KV cache has no room

    def decode(self, runner: Runner, sequence: int, position: int) -> None:
        """After a ContextFullError, the sequence's memory may hold a part of it."""
        handle = self._encoder.handle
        if mtmd.mtmd_decode_use_non_causal(handle, self._chunk) and self.n_cells > runner.n_ubatch:
            raise ValueError(
                f"this model reads an image in one batch, and this image has {self.n_cells} tokens: "
                f"load the model with n_ubatch={self.n_cells} or more, or make the image smaller"
            )
        if self._embeddings is None:
            self._embeddings = self._encoded(runner)
        rows = self._embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        end, no_callback = llama.llama_pos(), mtmd.mtmd_helper_post_decode_callback()
        place = position, sequence, runner.n_batch, ctypes.byref(end)
        runner.decode_with(
            lambda: mtmd.mtmd_helper_decode_image_chunk(
                handle, runner.ctx, self._chunk, rows, *place, no_callback, None
            )
        )
        self._embeddings = None

    def _encoded(self, runner: Runner) -> Floats:
        with with_native_errors(RuntimeError):
            if mtmd.mtmd_encode_chunk(self._encoder.handle, self._chunk):
                raise RuntimeError("cannot encode the image")
        shape = self.n_cells, llama.llama_model_n_embd_inp(llama.llama_get_model(runner.ctx))
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._encoder.handle), shape).copy()


class Encoder:
    def __init__(
        self, path: str, model: Any, *, n_threads: int, gpu: int | None, identity: str
    ) -> None:
        """`identity` names its weights in the tokens of images, which may outlive the process."""
        self._identity = identity
        log, user_data = llama.llama_log_callback(), ctypes.c_void_p()
        llama.llama_log_get(ctypes.byref(log), ctypes.byref(user_data))
        mtmd.mtmd_helper_log_set(log, user_data)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.device, params.n_threads = gpu is not None, gpu, n_threads
        params.warmup, params.print_timings = gpu is not None, False  # RAM is taken on first use
        with with_native_errors(ValueError):
            if not (handle := mtmd.mtmd_init_from_file(os.fsencode(path), model, params)):
                raise ValueError(f"{path} is not a vision file for this model")
        self.handle = handle
        if not mtmd.mtmd_support_vision(handle):
            self.close()
            raise ValueError(f"{path} has no encoder for images")

    def close(self) -> None:
        handle, self.handle = self.handle, None
        mtmd.mtmd_free(handle)

    def tokenize(self, text: str, images: Sequence[Pixels]) -> Prompt:
        """The text has a MEDIA_MARKER for each image."""
        chunks, tokens, tiles = self._chunks_of(text, images), list[int](), []
        n_seen: collections.Counter[bytes] = collections.Counter()
        for index in range(mtmd.mtmd_input_chunks_size(chunks.handle)):
            chunk = mtmd.mtmd_input_chunks_get(chunks.handle, index)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                count = ctypes.c_size_t()
                found = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
                tokens += found[: count.value] if count.value else []
                continue
            tiles.append(tile := Tile(self, chunks, chunk))
            n_seen[name := mtmd.mtmd_input_chunk_get_id(chunk)] += 1
            tokens += _stand_ins(b"%s %d" % (name, n_seen[name]), tile.n_positions).tolist()
        if tokens[-1] < 0:
            raise ValueError("the prompt ends with an image: give some text after it")
        return Prompt(tokens, tiles)

    def _chunks_of(self, text: str, images: Sequence[Pixels]) -> _Chunks:
        chunks, data, bitmaps = _Chunks(), text.encode(), []
        try:
            for width, height, rgb in images:
                values = ctypes.cast(ctypes.c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8))
                bitmaps.append(mtmd.mtmd_bitmap_init(width, height, values))
                name = blake3(f"{self._identity} {width} {height} ".encode()).update(rgb)
                mtmd.mtmd_bitmap_set_id(bitmaps[-1], name.hexdigest().encode())
            given = ctypes.byref(mtmd.mtmd_input_text(data, len(data), True, True))
            listed = (mtmd.mtmd_bitmap_p_ctypes * len(bitmaps))(*bitmaps)
            with with_native_errors(ValueError):
                if mtmd.mtmd_tokenize(self.handle, chunks.handle, given, listed, len(bitmaps)):
                    raise ValueError("cannot prepare the images for this model")
        finally:
            for bitmap in bitmaps:
                mtmd.mtmd_bitmap_free(bitmap)
        return chunks


def _stand_ins(name: bytes, count: int) -> Tokens:
    words = np.frombuffer(blake3(name).digest(4 * count), "<i4")
    return np.array(words | np.iinfo(np.int32).min, np.intc)


def by_position(tokens: Tokens, tiles: Sequence[Tile]) -> dict[int, Tile]:
    """Where each begins."""
    positions, found, n_before = np.flatnonzero(tokens < 0), {}, 0
    for tile in tiles:
        found[int(positions[n_before])] = tile
        n_before += tile.n_positions
    return found

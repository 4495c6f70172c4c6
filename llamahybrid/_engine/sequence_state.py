"""Copies of one sequence's part of a context's memory, in llama.cpp's own format."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import numpy.typing as npt

from llamahybrid._native import llama

Bytes = npt.NDArray[np.uint8]
WHOLE = 0
CHECKPOINT = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY  # recurrent state and sliding windows


def byte_pointer(data: Bytes) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


def read(ctx: Any, sequence: int, part: int) -> Bytes:
    data = np.empty(llama.llama_state_seq_get_size_ext(ctx, sequence, part), np.uint8)
    size = llama.llama_state_seq_get_data_ext(ctx, byte_pointer(data), data.size, sequence, part)
    if size != data.size:
        raise RuntimeError("cannot copy the context's state")
    return data


def write(ctx: Any, sequence: int, part: int, data: Bytes) -> bool:
    return bool(
        llama.llama_state_seq_set_data_ext(ctx, byte_pointer(data), data.size, sequence, part)
    )

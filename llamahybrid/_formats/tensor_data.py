"""The values of a GGUF's tensors: reading some, and writing small files."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt

from llamahybrid._formats.files import FileKind, StrPath, first_bytes, replacing
from llamahybrid._formats.gguf_facts import Tensor

Type = gguf.GGMLQuantizationType
WHOLE_NUMBERS = {Type.I32: "<i4", Type.I64: "<i8"}
FIRST_KEY_OFFSET = 24


def row_bytes(kind: int, width: int) -> int:
    block, size = gguf.GGML_QUANT_SIZES[Type(kind)]
    return int(width // block * size)


def stored_rows(tensor: Tensor) -> npt.NDArray[np.uint8]:
    """Mapped, not read."""
    shape = math.prod(tensor.shape[:-1]), row_bytes(tensor.kind, tensor.shape[-1])
    if not 0 < math.prod(shape) <= tensor.size:
        raise ValueError(f"{tensor.path} is truncated or damaged: a tensor lacks its data")
    return np.memmap(tensor.path, np.uint8, "r", tensor.offset, shape)


def values(tensor: Tensor, rows: Any = slice(None)) -> npt.NDArray[Any]:
    """[n_rows, width], as float32 unless they are whole numbers."""
    stored = np.array(stored_rows(tensor)[rows])
    if tensor.kind in WHOLE_NUMBERS:
        return stored.view(WHOLE_NUMBERS[Type(tensor.kind)])
    return np.asarray(gguf.dequantize(stored, Type(tensor.kind)), np.float32)


def add_matrix(writer: gguf.GGUFWriter, name: str, matrix: npt.NDArray[Any], kind: Type) -> None:
    """As F16 if its rows do not divide into the type's blocks."""
    if matrix.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        kind = Type.F16
    writer.add_tensor(
        name, gguf.quantize(np.ascontiguousarray(matrix, np.float32), kind), raw_dtype=kind
    )


def gguf_kind(architecture: str) -> FileKind:
    """Known by its first key, so that a file that is damaged further on can be made again."""
    key, value = b"general.architecture", architecture.encode()
    entry = struct.pack(
        f"<Q{len(key)}sIQ{len(value)}s", len(key), key, gguf.GGUFValueType.STRING, len(value), value
    )

    def recognises(path: Path) -> bool:
        start = first_bytes(path, FIRST_KEY_OFFSET + len(entry))
        return start.startswith(b"GGUF") and start[FIRST_KEY_OFFSET:] == entry

    return FileKind(f"a GGUF of the architecture {architecture}", recognises)


@contextlib.contextmanager
def writing(path: StrPath, architecture: str) -> Iterator[gguf.GGUFWriter]:
    """The file appears, whole, at the end of the block."""
    with (
        replacing(path, gguf_kind(architecture)) as temporary,
        contextlib.closing(gguf.GGUFWriter(temporary, architecture)) as writer,
    ):
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()

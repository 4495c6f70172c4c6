"""A LoRA for a one-layer drafter, and its .dlra file; see docs/formats.md."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import numpy.typing as npt
from blake3 import blake3

from llamahybrid._formats.files import FileKind, StrPath, replacing

MAGIC, VERSION = b"DLRA", 1
LORA = FileKind.starting_with(MAGIC, "a drafter's LoRA")
ADAPTERS = ("Q", "K", "V", "O", "MLP1", "MLP2")
HEADER = struct.Struct("<4sIIfI12I")
CHECKSUM_BYTES = 32
MAX_BYTES = 1 << 30  # rank 4 on Qwen3.6's MTP block is 0.4 MB
Floats = npt.NDArray[np.float32]
Shapes = Sequence[tuple[int, int]]  # (in, out) by adapter


@dataclass(frozen=True)
class Lora:
    alpha: float
    pairs: Sequence[tuple[Floats, Floats]]  # A [rank, in] and B [out, rank], by adapter

    def save(self, path: StrPath) -> None:
        sizes = [size for a, b in self.pairs for size in (a.shape[1], b.shape[0])]
        data = HEADER.pack(MAGIC, VERSION, len(self.pairs[0][0]), self.alpha, len(ADAPTERS), *sizes)
        data += b"".join(matrix.astype("<f4").tobytes() for pair in self.pairs for matrix in pair)
        with replacing(path, LORA) as temporary:
            temporary.write_bytes(data + blake3(data).digest())

    @classmethod
    def load(cls, path: StrPath, wanted: Shapes | None = None) -> Lora:
        """Raises ValueError, naming the fault, for a damaged file or one of other shapes."""
        with Path(path).open("rb") as file:
            try:
                return _read(file, wanted)
            except ValueError as fault:
                raise ValueError(f"cannot use the drafter LoRA {path}: {fault}") from None


def _check_header(
    header: bytes, file_size: int, wanted: Shapes | None
) -> tuple[int, float, Shapes]:
    if len(header) < HEADER.size:
        raise ValueError(f"it is shorter than a DLRA file's {HEADER.size}-byte header")
    magic, version, rank, alpha, count, *sizes = HEADER.unpack(header)
    if magic != MAGIC:
        raise ValueError("it does not start with DLRA")
    if version != VERSION:
        raise ValueError(f"it has format version {version}, not {VERSION}")
    if count != len(ADAPTERS):
        raise ValueError(f"it has {count} adapters, not {len(ADAPTERS)}")
    if not (rank and all(sizes) and math.isfinite(alpha)):
        raise ValueError("its rank or a shape is 0, or its alpha is not a number")
    if file_size != (expected := HEADER.size + 4 * rank * sum(sizes) + CHECKSUM_BYTES):
        raise ValueError(f"its length is {file_size} bytes, and its header calls for {expected}")
    if file_size > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    shapes = list(zip(sizes[::2], sizes[1::2], strict=True))
    for name, found, needed in zip(ADAPTERS, shapes, wanted or shapes, strict=True):
        if found != needed:
            raise ValueError(
                f"its {name} has the shape (in, out) {found}, and the drafter's {needed}"
            )
    return rank, alpha, shapes


def _read(file: BinaryIO, wanted: Shapes | None) -> Lora:
    header, file_size = file.read(HEADER.size), os.fstat(file.fileno()).st_size
    rank, alpha, shapes = _check_header(header, file_size, wanted)
    checksum = blake3(header)
    while n_left := file_size - CHECKSUM_BYTES - file.tell():
        if not (chunk := file.read(min(n_left, 1 << 20))):
            break
        checksum.update(chunk)
    if checksum.digest() != file.read():
        raise ValueError("its BLAKE3 checksum is wrong: the file is damaged")

    def matrix(rows: int, columns: int) -> Floats:
        values = np.frombuffer(file.read(4 * rows * columns), "<f4").reshape(rows, columns)
        if not np.isfinite(values).all():
            raise ValueError("it holds values that are not finite")
        return values

    file.seek(HEADER.size)
    return Lora(alpha, [(matrix(rank, n_in), matrix(n_out, rank)) for n_in, n_out in shapes])

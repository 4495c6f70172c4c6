"""The expert profile and its .moeprof file; see docs/formats.md."""

from __future__ import annotations

import os
import struct
from pathlib import Path

import numpy as np
import numpy.typing as npt

from llamahybrid._formats.files import FileKind, StrPath, replacing

MAGIC = b"LMCP"
PROFILE = FileKind.starting_with(MAGIC, "a profile")
VERSION = 1
HEADER = struct.Struct("<4sIII")
STEADY_SCORE = 100  # of an expert that every token uses
MAX_SCORES = 1 << 24  # a thousand times Qwen3.6-35B-A3B's


class Profile:
    """How much each expert has been used lately: float32 `scores`, [n_layer, n_expert]."""

    def __init__(self, scores: npt.ArrayLike) -> None:
        with np.errstate(over="ignore"):
            given = np.array(scores, dtype=np.float32)
        if given.ndim != 2 or not 0 < given.size <= MAX_SCORES:
            raise ValueError(f"scores must be [n_layer, n_expert], not of shape {given.shape}")
        given[~(np.isfinite(given) & (given > 0))] = 0
        self.scores: npt.NDArray[np.float32] = given

    @classmethod
    def load(cls, path: StrPath) -> Profile:
        """Raises ValueError, naming the fault, if the file is not a whole profile."""
        with Path(path).open("rb") as file:
            try:
                shape = _read_shape(file.read(HEADER.size), os.fstat(file.fileno()).st_size)
            except ValueError as fault:
                raise ValueError(f"cannot read the profile {path}: {fault}") from None
            return cls(np.frombuffer(file.read(), dtype="<f4").reshape(shape))

    def save(self, path: StrPath) -> None:
        """Writes the file atomically. Raises ValueError if a file of another kind is there."""
        scores = Profile(self.scores).scores
        with replacing(path, PROFILE) as temporary:
            header = HEADER.pack(MAGIC, VERSION, *scores.shape)
            temporary.write_bytes(header + scores.astype("<f4").tobytes())

    def __repr__(self) -> str:
        return "<Profile of {} layers of {} experts>".format(*self.scores.shape)


def _read_shape(header: bytes, file_size: int) -> tuple[int, int]:
    if len(header) < HEADER.size:
        raise ValueError("it is shorter than a profile's 16-byte header")
    magic, version, n_layer, n_expert = HEADER.unpack(header)
    if magic != MAGIC:
        raise ValueError("it is not an expert profile: it does not start with LMCP")
    if version != VERSION:
        raise ValueError(f"it has format version {version}, not {VERSION}")
    if not 0 < n_layer * n_expert <= MAX_SCORES:
        raise ValueError(f"no model has {n_layer} layers of {n_expert} experts")
    if file_size != (expected := HEADER.size + 4 * n_layer * n_expert):
        raise ValueError(f"it has {file_size} bytes, and its header calls for {expected}")
    return n_layer, n_expert

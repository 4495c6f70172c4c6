"""Tells one GGUF's weights from another's of the same shape, such as a fine-tune's."""

from __future__ import annotations

import functools
from pathlib import Path

from blake3 import blake3

from llamahybrid._formats.gguf_facts import ModelFacts
from llamahybrid._store import measurements

CHUNK_BYTES = 1 << 20
UNKNOWN = ""


class Weights:
    """To be made when they are loaded. Nothing is read until the fingerprint is needed."""

    def __init__(self, facts: ModelFacts) -> None:
        self._tensors = facts.tensors
        paths = sorted({tensor.path for tensor in facts.tensors.values()})
        self._files = {path: path.resolve() for path in paths}  # the program may change directory
        self._loaded_versions = self._versions()

    def __str__(self) -> str:
        return self.fingerprint

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """A pickle holds the fingerprint alone."""
        return str, (self.fingerprint,)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of every tensor. It is UNKNOWN if the files are no longer those that were loaded."""
        key = list(self._files.values()), self._loaded_versions
        if remembered := measurements.recall("fingerprint", key).get("hash"):
            return str(remembered)
        try:
            found = self._hash()
            if self._versions() != self._loaded_versions:
                return UNKNOWN
        except OSError:
            return UNKNOWN
        measurements.remember("fingerprint", key, {"hash": found})
        return found

    def _versions(self) -> list[tuple[int, ...]]:
        statuses = map(Path.stat, self._files.values())
        return [
            (each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses
        ]

    def _hash(self) -> str:
        """Saved states hold it, so it never changes. Names of files, metadata and shards do not count."""
        digest = blake3()
        for name, tensor in sorted(self._tensors.items()):
            digest.update(f"{name} {int(tensor.kind)} {list(tensor.shape)}".encode())
            with self._files[tensor.path].open("rb") as file:
                file.seek(tensor.offset)
                for start in range(0, tensor.size, CHUNK_BYTES):
                    digest.update(file.read(min(CHUNK_BYTES, tensor.size - start)))
        return digest.hexdigest(16)

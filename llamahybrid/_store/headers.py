"""Stand-ins for a repository's models: their headers, with a hole where the weights would be."""

from __future__ import annotations

from pathlib import Path

from llamahybrid._formats.files import write_sparse
from llamahybrid._formats.gguf_facts import header_size, shard_names
from llamahybrid._store.repository import Repository

FIRST_READ, LONGEST_READ, LONGEST_HEADER = 1 << 16, 1 << 20, 1 << 28
VOCABULARY_KEY = b"tokenizer.ggml.tokens"
AFTER_VOCABULARY = 1 << 18  # at most, of a header: the template and the list of tensors
SAMPLE = 4096


class Headers:
    def __init__(self, repository: Repository, folder: Path) -> None:
        self._repository, self._folder = repository, folder
        self._vocabulary = b""  # nearly all of a header, and the same in every quant

    def path_of(self, model: str) -> Path:
        """The model itself, if it has been downloaded."""
        if kept := self._repository.kept_path(model):
            return kept
        for shard in shard_names(model):
            if not (size := self._repository.files().get(shard)):
                raise ValueError(f"{shard} is missing from {self._repository.name}, or empty")
            write_sparse(self._folder / Path(shard).name, self._header(shard, size), size)
        return self._folder / Path(model).name

    def _header(self, file: str, file_size: int) -> bytes:
        start = self._with_known_vocabulary(
            file, self._repository.read(file, 0, FIRST_READ), file_size
        )
        step = FIRST_READ
        while not (size := header_size(start, file)):
            if len(start) >= min(file_size, LONGEST_HEADER):
                raise ValueError(f"{file} is truncated or damaged in its header")
            start += self._repository.read(file, len(start), step)
            step = min(2 * step, LONGEST_READ)
        if 0 < (at := start.find(VOCABULARY_KEY)) < size - AFTER_VOCABULARY:
            self._vocabulary = start[at : size - AFTER_VOCABULARY]
        return start[:size]

    def _with_known_vocabulary(self, file: str, start: bytes, file_size: int) -> bytes:
        """If this file has the same bytes at both its ends."""
        known = self._vocabulary
        at = start.find(known[:SAMPLE])
        if at > 0 and len(start) < (end := at + len(known)) < file_size:
            same = self._repository.read(file, end - SAMPLE, SAMPLE) == known[-SAMPLE:]
            return start[:at] + known if same else start
        return start

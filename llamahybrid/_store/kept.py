"""Files that have been downloaded, and which of them make a whole model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from llamahybrid._formats.gguf_facts import shard_names

MAIN = "main"
SHORTEST_COMMIT = 7


@dataclass(frozen=True)
class KeptFile:
    name: str  # in its repository
    folder: Path
    commit: str
    revisions: frozenset[str]  # the branches and tags for which it was downloaded
    content_hash: str | None  # as the hub gave it, where that is known without reading the file
    origin_known: bool = True  # in a `local_dir`, a file may come from any repository

    @property
    def path(self) -> Path:
        return self.folder / self.name

    def is_of(self, revision: str | None) -> bool:
        """As far as can be told without the hub."""
        if not revision:
            return MAIN in self.revisions or not self.revisions
        is_commit = len(revision) >= SHORTEST_COMMIT and self.commit.startswith(revision)
        return is_commit or revision in self.revisions


def whole_copies(model: str, files: Iterable[KeptFile]) -> list[list[KeptFile]]:
    """Each has all the shards from one commit. They come in the order of `files`."""
    commits: dict[tuple[Path, str], dict[str, KeptFile]] = {}
    shards = dict.fromkeys(shard_names(model))
    for file in files:
        if file.name in shards:
            commits.setdefault((file.folder, file.commit), {})[file.name] = file
    return [[at[shard] for shard in shards] for at in commits.values() if len(at) == len(shards)]


def size_on_disk(paths: Iterable[Path]) -> int:
    """A file counts once, however many links lead to it."""
    return sum(path.stat().st_size for path in {path.resolve() for path in paths})

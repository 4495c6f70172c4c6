"""What the cache holds, by name. `list` prints these entries, and `rm` removes them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llamahybrid._formats.gguf_facts import shard_names
from llamahybrid._store import hub
from llamahybrid._store.hub_cache import HubCache
from llamahybrid._store.kept import KeptFile, size_on_disk, whole_copies

COMPANIONS = {"MTP": hub.MTP, "vision": hub.VISION}


@dataclass(frozen=True)
class Entry:
    """No two entries have a file in common."""

    name: str
    path: Path | None = None  # of the copy that is loaded, if there is a whole one
    files: Sequence[KeptFile] = ()  # with every version, and the companions that it alone uses
    old: Sequence[KeptFile] = ()  # those of them that another version has replaced
    companions: dict[str, bool] = field(default_factory=dict)  # whether other models use each
    leftovers: Sequence[Path] = ()

    @property
    def size_bytes(self) -> int:
        return size_on_disk([*(file.path for file in self.files), *self.leftovers])


def ggufs(cache: HubCache) -> list[KeptFile]:
    """The other files belong to other programs."""
    return [file for file in cache.files() if file.name.lower().endswith(".gguf")]


def entries(cache: HubCache) -> list[Entry]:
    kept = ggufs(cache)
    firsts = sorted({shard_names(file.name)[0] for file in kept})
    companions = {
        model: {
            label: file
            for label, kind in COMPANIONS.items()
            if (file := hub.companion(model, kind, firsts))
        }
        for model in hub.models_among(firsts)
    }
    n_users = Counter(file for used in companions.values() for file in used.values())
    found = []
    for gguf, name in hub.names_of([each for each in firsts if each not in n_users]).items():
        used = companions.get(gguf, {})
        own = [gguf, *(file for file in used.values() if n_users[file] == 1)]
        versions = [_versions(each, kept) for each in own]
        found.append(
            Entry(
                f"{cache.name}:{name}",
                path=next((copy[0].path for copy in whole_copies(gguf, kept)), None),
                files=[file for files, _ in versions for file in files],
                old=[file for _, old in versions for file in old],
                companions={label: n_users[file] > 1 for label, file in used.items()},
            )
        )
    leftovers = cache.leftovers()
    return found + [Entry(cache.name, leftovers=leftovers)] * bool(leftovers)


def _versions(gguf: str, kept: Collection[KeptFile]) -> tuple[list[KeptFile], list[KeptFile]]:
    """All its files, and the old ones among them."""
    shards = set(shard_names(gguf))
    files = [file for file in kept if file.name in shards]
    current = {file.path.resolve() for file in next(iter(whole_copies(gguf, files)), files)}
    return files, [file for file in files if file.path.resolve() not in current]


def remove(cache: HubCache, files: Collection[KeptFile], leftovers: Collection[Path]) -> int:
    """Returns the bytes that have really been freed."""
    paths = {file.path for file in files}
    sizes = {path.resolve(): path.stat().st_size for path in [*paths, *leftovers]}
    for leftover in leftovers:
        leftover.unlink()
    cache.remove(paths)
    return sum(size for path, size in sizes.items() if not path.exists())

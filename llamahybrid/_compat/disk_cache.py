"""llama-cpp-python's cache of states on disk, kept private, as a state holds its prompt."""

from __future__ import annotations

import contextlib
import os
import pickle
from pathlib import Path
from typing import Any

import diskcache

from llamahybrid._formats import permissions
from llamahybrid._formats.files import PRIVATE, replacing
from llamahybrid._llama_cpp import llama_cache

DATABASE = diskcache.core.DBNAME  # its keys are the prompts' tokens


class _PrivateDisk(diskcache.Disk):  # type: ignore[misc]
    def store(self, value: Any, read: bool, key: Any = diskcache.UNKNOWN) -> tuple[Any, ...]:
        name, path = self.filename(key, value)
        with replacing(path, PRIVATE) as temporary, temporary.open("wb") as file:
            pickle.dump(value, file, self.pickle_protocol)
        return Path(path).stat().st_size, diskcache.core.MODE_PICKLE, name, None


class LlamaDiskCache(llama_cache.LlamaDiskCache):  # type: ignore[misc]
    """A cache of states in a folder. Only this user can read its files."""

    def __init__(
        self, cache_dir: str = ".cache/llama_cache", capacity_bytes: int = 2 << 30
    ) -> None:
        llama_cache.BaseLlamaCache.__init__(self, capacity_bytes)
        folder = Path(os.path.expandvars(cache_dir)).expanduser()  # as diskcache reads it
        permissions.create_private_folder(folder)
        permissions.create_private_file(folder / DATABASE)
        self.cache = diskcache.Cache(
            str(folder),
            disk=_PrivateDisk,
            size_limit=capacity_bytes,
            eviction_policy="least-recently-used",
            cull_limit=0,
        )
        for path in (*folder.glob(f"{DATABASE}-*"), *folder.glob("??/??/*.val")):
            with contextlib.suppress(FileNotFoundError):  # another process has evicted it
                permissions.make_private(path)

"""The cache directory."""

from __future__ import annotations

import os
from pathlib import Path

from platformdirs import user_cache_path

from llamahybrid._formats.gguf_facts import Tensor


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("LLAMAHYBRID_CACHE") or user_cache_path("llamahybrid"), name)


def prompts_folder() -> Path:
    return cache_folder("prompts")


def clusters_path(head: Tensor, size: int) -> Path:
    return cache_folder("clusters") / f"{head.fingerprint()}-{size}.gguf"

"""Run mixture-of-experts GGUF models that do not fit the GPU, with llama-cpp-python's API."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llamahybrid import _aliases
from llamahybrid._aliases import install as install
from llamahybrid._draft_config import DraftConfig as DraftConfig
from llamahybrid._profile import Profile as Profile

if TYPE_CHECKING:
    from llamahybrid._llama import Llama as Llama

__version__ = "0.1.0"
_OWN_NAMES = ["DraftConfig", "Profile", "install"]


def __getattr__(name: str) -> Any:
    # The native library loads on first use, so that the file formats work without it.
    if name == "__all__":
        return _OWN_NAMES + [each for each in dir(_aliases.layer()) if not each.startswith("_")]
    if not name.startswith("_") and hasattr(_aliases.layer(), name):
        return getattr(_aliases.layer(), name)
    raise AttributeError(f"module 'llamahybrid' has no attribute {name!r}")

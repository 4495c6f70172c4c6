"""Run mixture-of-experts GGUF models that do not fit the GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llamahybrid._profile import Profile

if TYPE_CHECKING:
    from llamahybrid._llama import Llama

__all__ = ["Llama", "Profile"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # The native library loads on first use, so that the file formats work without it.
    if name == "Llama":
        from llamahybrid._llama import Llama

        return Llama
    raise AttributeError(f"module 'llamahybrid' has no attribute {name!r}")

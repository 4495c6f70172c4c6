"""Run mixture-of-experts GGUF models that do not fit the GPU, with llama-cpp-python's API."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from llamahybrid._compat import aliases as _aliases
from llamahybrid._formats.profile import Profile as Profile
from llamahybrid._settings.draft_config import DraftConfig as DraftConfig

if TYPE_CHECKING:
    from llamahybrid._drafting.speculation import DraftStats as DraftStats
    from llamahybrid._engine.expert_cache import CacheStats as CacheStats
    from llamahybrid._llama import Llama as Llama
    from llamahybrid._planning.plan import Plan as Plan

__version__ = "0.1.0"
_OWN_NAMES = ["DraftConfig", "Profile", "install"]
_NATIVE_NAMES = ["CacheStats", "DraftStats", "Plan"]  # which load on first use


def _layer() -> ModuleType:
    """llama-cpp-python's names. They load on first use, so that the formats need no native library."""
    import llamahybrid._llama  # noqa: F401  (it puts our class in place of the stock one)

    return sys.modules[_aliases.LAYER]


_stock_names = _aliases.Aliases(_aliases.STOCK_NAMES, _layer)
sys.meta_path.insert(0, _aliases.Aliases(_aliases.OWN_NAMES, _layer))


def install() -> None:
    """From now on, `import llama_cpp` and its submodules give this package."""
    if (imported := sys.modules.get("llama_cpp")) and imported.__name__ != _aliases.LAYER:
        raise RuntimeError(
            "llamahybrid.install() comes too late: the stock llama_cpp has been imported. "
            "Call it before any import that uses llama_cpp, or start with `llamahybrid run`."
        )
    if _stock_names not in sys.meta_path:
        sys.meta_path.insert(0, _stock_names)


def __getattr__(name: str) -> Any:
    if name == "__all__":
        stock = [each for each in dir(_layer()) if not each.startswith("_")]
        return _OWN_NAMES + _NATIVE_NAMES + stock
    if name in _NATIVE_NAMES:
        from llamahybrid import _llama

        return getattr(_llama, name)
    if not name.startswith("_") and hasattr(_layer(), name):
        return getattr(_layer(), name)
    raise AttributeError(f"module 'llamahybrid' has no attribute {name!r}")

"""Makes llama-cpp-python's module names import our private copy of its Python layer."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

LAYER = "llamahybrid._llama_cpp"
OWN_NAMES = re.compile(r"llamahybrid(\.(llama|llama_\w+|mtmd_cpp|llava_cpp|server(\.\w+)?))")
STOCK_NAMES = re.compile(r"llama_cpp((\.\w+)*)")


def layer(submodule: str = "") -> ModuleType:
    importlib.import_module("llamahybrid._llama")  # puts our class in place of the stock one
    return importlib.import_module(LAYER + submodule)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: re.Pattern[str]) -> None:
        self.names = names

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        match = self.names.fullmatch(name)
        if match and (not match[1] or importlib.util.find_spec(LAYER + match[1])):
            return ModuleSpec(name, self, loader_state=match[1], is_package=not match[1])
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = layer(module.__spec__.loader_state)


_stock_names = _Finder(STOCK_NAMES)
sys.meta_path.append(_Finder(OWN_NAMES))


def install() -> None:
    """From now on, `import llama_cpp` and its submodules give this package."""
    if (imported := sys.modules.get("llama_cpp")) and imported.__name__ != LAYER:
        raise RuntimeError(
            "llamahybrid.install() comes too late: the stock llama_cpp has been imported. "
            "Call it before any import that uses llama_cpp, or start with `llamahybrid run`."
        )
    if _stock_names not in sys.meta_path:
        sys.meta_path.insert(0, _stock_names)

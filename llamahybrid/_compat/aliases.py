"""Gives llama-cpp-python's modules under our package's name and, after `install()`, under its own."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

LAYER = "llamahybrid._llama_cpp"
OWN_NAMES = re.compile(r"llamahybrid(\.(llama|llama_\w+|mtmd_cpp|llava_cpp|server(\.\w+)?))")
STOCK_NAMES = re.compile(r"llama_cpp((\.\w+)*)")


class Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: re.Pattern[str], load_layer: Callable[[], object]) -> None:
        self._names, self._load_layer = names, load_layer

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        match = self._names.fullmatch(name)
        if match and (not match[1] or importlib.util.find_spec(LAYER + match[1])):
            return ModuleSpec(name, self, loader_state=LAYER + match[1], is_package=not match[1])
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        self._load_layer()
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)

"""What the build has chosen, and what the user has told it."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WHEELS = "LLAMAHYBRID_CUDA_WHEELS"


class RefusalError(Exception):
    """One sentence, with the cure."""


@dataclass(frozen=True)
class Choice:
    defines: dict[str, str]  # for CMake
    reason: str
    is_warning: bool = False  # the user must see the reason, even from a quiet installer
    needs_ninja: bool = False  # on Windows

    @property
    def uses_wheels(self) -> bool:
        return self.defines.get(WHEELS) == "ON"


def native_module(name: str) -> ModuleType:
    """One of llamahybrid._native's, which cannot be imported before it is built."""
    spec = importlib.util.spec_from_file_location(name, ROOT / f"llamahybrid/_native/{name}.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def users_defines(config_settings: Mapping[str, Any]) -> dict[str, str]:
    arguments = [os.environ.get(name, "") for name in ("CMAKE_ARGS", "SKBUILD_CMAKE_ARGS")]
    arguments += [f"-D{each}" for each in os.environ.get("SKBUILD_CMAKE_DEFINE", "").split(";")]
    for key, value in config_settings.items():
        name = key.removeprefix("skbuild.")
        if name.startswith("cmake.define."):
            arguments.append(f"-D{name.removeprefix('cmake.define.')}={value}")
        elif name == "cmake.args":
            arguments += [value] if isinstance(value, str) else value
    return dict(re.findall(r"""-D ?(\w+)(?::\w+)?=["']?([^\s;"']*)""", " ".join(arguments)))


def is_on(value: str | None) -> bool:
    return str(value).upper() in ("1", "ON", "YES", "TRUE", "Y")

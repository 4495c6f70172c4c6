"""The PEP 517 hooks, and the provider of the dependencies that vary by machine."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from scikit_build_core import build

from buildsystem import cuda_wheels, gpu, msvc
from buildsystem.choice import Choice, RefusalError, users_defines

ConfigSettings = dict[str, Any]
TERMINAL = "CONOUT$" if sys.platform == "win32" else "/dev/tty"

build_sdist = build.build_sdist
get_requires_for_build_sdist = build.get_requires_for_build_sdist
_choice = Choice({}, "")  # scikit-build-core gives a provider no config settings


def _prepared(config_settings: ConfigSettings | None) -> ConfigSettings:
    global _choice
    settings = config_settings or {}
    try:
        _choice = gpu.choose(users_defines(settings))
        if sys.platform == "win32" and _choice.needs_ninja:
            msvc.use_ninja(os.environ)
    except RefusalError as refusal:
        sys.exit(f"llamahybrid: {refusal} (CMAKE_ARGS=-DGGML_CUDA=OFF builds for the CPU alone).")
    print(f"llamahybrid: {_choice.reason}", flush=True)
    return {f"cmake.define.{name}": value for name, value in _choice.defines.items()} | settings


def _requirements_hook(hook: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def wrapped(config_settings: ConfigSettings | None = None) -> list[str]:
        return [*hook(_prepared(config_settings)), *cuda_wheels.TO_BUILD * _choice.uses_wheels]

    return wrapped


def _warn_on_terminal() -> None:
    """Installers hide what a build prints, unless it fails."""
    with contextlib.suppress(OSError), open(TERMINAL, "w", errors="replace") as terminal:  # noqa: PTH123
        print(f"\nllamahybrid: {_choice.reason}", file=terminal)


def _building_hook(hook: Callable[..., str], *, compiles: bool = False) -> Callable[..., str]:
    def wrapped(
        folder: str, config_settings: ConfigSettings | None = None, *rest: Any, **named: Any
    ) -> str:
        settings = _prepared(config_settings)
        if compiles and _choice.is_warning:
            _warn_on_terminal()
        return hook(folder, settings, *rest, **named)

    return wrapped


get_requires_for_build_wheel = _requirements_hook(build.get_requires_for_build_wheel)
get_requires_for_build_editable = _requirements_hook(build.get_requires_for_build_editable)
prepare_metadata_for_build_wheel = _building_hook(build.prepare_metadata_for_build_wheel)
prepare_metadata_for_build_editable = _building_hook(build.prepare_metadata_for_build_editable)
build_wheel = _building_hook(build.build_wheel, compiles=True)
build_editable = _building_hook(build.build_editable, compiles=True)


def dynamic_metadata(settings: Mapping[str, Any], _project: object) -> dict[str, list[str]]:
    return {"dependencies": [*settings["dependencies"], *cuda_wheels.TO_RUN * _choice.uses_wheels]}


def dynamic_wheel(_settings: object) -> dict[str, bool]:
    """So that no installer takes an sdist's dependencies for those of its wheel."""
    return {"dependencies": True}

"""Lets Windows find the libraries that a GPU backend needs. Linux has their folders in the RPATH."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

BUILT_WITH = "toolkit-folder.txt"  # beside the backend; the build writes it
TOOLKIT_VARIABLES = ("CUDA_PATH", "HIP_PATH")  # and those like CUDA_PATH_V12_4
TOOLKIT_FOLDERS = ("bin/x64", "bin")  # CUDA 13 has its DLLs in the first


def needed(backend: Path, nvidia_packages: Iterable[Path]) -> list[Path]:
    """Those that exist, as a variable often outlives its toolkit."""
    record = backend.with_name(BUILT_WITH)
    toolkits = record.read_text(encoding="utf-8").splitlines() if record.exists() else []
    toolkits += [
        os.environ[name] for name in sorted(os.environ) if name.startswith(TOOLKIT_VARIABLES)
    ]
    folders = [package / "cu13/bin/x86_64" for package in nvidia_packages]
    folders += [Path(root.strip('"'), part) for root in toolkits for part in TOOLKIT_FOLDERS]
    # Path.is_dir would raise for a drive that is not ready.
    return [each for each in dict.fromkeys(folders) if each.is_absolute() and os.path.isdir(each)]  # noqa: PTH112


def add(folders: Iterable[Path]) -> None:
    """For this process, and through the path for the server."""
    for folder in map(str, folders):
        os.add_dll_directory(folder)  # type: ignore[attr-defined, unused-ignore]
        os.environ["PATH"] = f"{os.environ.get('PATH', '')}{os.pathsep}{folder}"

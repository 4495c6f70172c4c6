"""Where Windows is told to look for a toolkit's DLLs, with a stand-in for add_dll_directory."""

import ctypes
import os
import sys
from pathlib import Path

import pytest
from llamahybrid._llama_cpp import _ctypes_extensions

from llamahybrid._native import backends, dll_folders


@pytest.fixture
def added(bare_machine, monkeypatch):
    folders = []

    def add_dll_directory(folder):
        if not (Path(folder).is_absolute() and Path(folder).is_dir()):
            raise FileNotFoundError(folder)
        folders.append(Path(folder))

    monkeypatch.setattr(os, "add_dll_directory", add_dll_directory, raising=False)
    monkeypatch.setenv("PATH", os.environ["PATH"])
    return folders


def try_cuda(folder, monkeypatch):
    monkeypatch.setattr(backends, "LIBRARY_FOLDER", folder)
    monkeypatch.setattr(backends, "_folders_of", lambda package: [folder / package])
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        return backends._tried(backends.Backend("CUDA", folder / "ggml-cuda.dll"))


@pytest.mark.parametrize("part", ["bin/x64", "bin"], ids=["CUDA 13", "CUDA 12"])
@pytest.mark.parametrize("named_by", ["CUDA_PATH", "CUDA_PATH_V13_0", "HIP_PATH", "the build"])
def test_the_toolkits_dlls_are_found(named_by, part, added, tmp_path, monkeypatch):
    (dlls := tmp_path / "Zoë's CUDA" / part).mkdir(parents=True)
    (wheel := tmp_path / "nvidia/cu13/bin/x86_64").mkdir(parents=True)
    if named_by == "the build":
        (tmp_path / dll_folders.BUILT_WITH).write_bytes(f"{tmp_path}/Zoë's CUDA\r\n".encode())
    else:
        monkeypatch.setenv(named_by, f"{tmp_path}/Zoë's CUDA")
    try_cuda(tmp_path, monkeypatch)
    assert added[:2] == [wheel, dlls]
    assert str(dlls) in os.environ["PATH"].split(os.pathsep)  # for the server


@pytest.mark.parametrize("variable", ["CUDA_PATH", "HIP_PATH"])
@pytest.mark.parametrize("value", ["{}/removed", "{}/half-removed", "", "."])
def test_a_stale_variable_breaks_nothing(variable, value, added, tmp_path, monkeypatch):
    (tmp_path / "half-removed/lib").mkdir(parents=True)
    (tmp_path / "llamahybrid-llama.dll").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(variable, value.format(tmp_path))
    assert "ggml-cuda.dll" in try_cuda(tmp_path, monkeypatch).problem and not added
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(ctypes, "CDLL", lambda path, **_: Path(path).name)
        assert _ctypes_extensions.load_shared_library("llama", tmp_path) == "llamahybrid-llama.dll"

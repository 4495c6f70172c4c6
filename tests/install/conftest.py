import os
import platform
import shutil

import pytest
from support import ROOT

from buildsystem import gpu, rocm
from llamahybrid._native import pci_gpus, vulkan_tools

TOOLKITS = ("CUDA", "HIP_PATH", "ROCM_PATH", "VULKAN_SDK", "CMAKE_ARGS")


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """A Linux with no card and no toolkit. Its root is tmp_path, and its path is bin there."""
    for name in [name for name in os.environ if name.startswith(TOOLKITS)]:
        monkeypatch.delenv(name)
    which = shutil.which

    def in_bin(name, path=None):
        if not path and name.endswith(("nvcc", "nvidia-smi", "glslc", "hipconfig")):
            return which(tmp_path / "bin" / os.path.basename(name))  # noqa: PTH119
        return which(name, path=path)

    monkeypatch.setattr(shutil, "which", in_bin)
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": "debian"})
    monkeypatch.setattr(rocm, "USUAL_ROOT", tmp_path / "opt/rocm")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path.replace("~", str(tmp_path)))
    for module in (gpu.pci_gpus, gpu.vulkan_tools, pci_gpus, vulkan_tools):
        monkeypatch.setattr(module, "SYSTEM", tmp_path)
    (tmp_path / "bin").mkdir()
    monkeypatch.chdir(ROOT)

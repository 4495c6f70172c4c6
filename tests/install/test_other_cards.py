"""AMD's and Intel's cards get a build of their own, or the command that makes one possible."""

import ctypes
import platform
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.nvidia import write_nvidia_smi

from buildsystem import backend, gpu, rocm
from llamahybrid._native import backends, pci_gpus, vulkan_tools
from llamahybrid._planning.gpu_advice import unused_gpu

RADEON, ARC, INTEL_BUILT_IN, GEFORCE = "1002:7480", "8086:e20b", "8086:46a6", "10de:2882"


def write(path, text="", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


@pytest.fixture
def on_linux(bare_machine, tmp_path):
    def plug_in(*cards):
        for index, card in enumerate(cards):
            for name, digits in zip(("vendor", "device"), card.split(":"), strict=True):
                write(tmp_path / f"sys/class/drm/card{index}/device/{name}", f"0x{digits}\n")

    return plug_in


@pytest.fixture
def on_windows(bare_machine, monkeypatch):
    def plug_in(*cards):
        ids = [
            r"PCI\VEN_{}&DEV_{}&REV_C1\6&1B2&0&0019".format(*c.upper().split(":")) for c in cards
        ]
        listed = "\0".join([r"ROOT\DISPLAY\0000", *ids, "", ""])

        def give_size(size, _class, _flags):
            size.contents.value = len(listed)

        def give_list(_class, into, size, _flags):
            into[:size] = listed

        manager = SimpleNamespace(
            CM_Get_Device_ID_List_SizeW=give_size, CM_Get_Device_ID_ListW=give_list
        )
        monkeypatch.setattr(ctypes, "CDLL", {"cfgmgr32": manager}.get)
        monkeypatch.setattr(rocm, "ON_WINDOWS", True)
        for module in (gpu.pci_gpus, gpu.vulkan_tools, pci_gpus, vulkan_tools):
            monkeypatch.setattr(module, "PLATFORM", "win32")

    return plug_in


@pytest.fixture(params=["on_linux", "on_windows"])
def plug_in(request):
    return request.getfixturevalue(request.param)


def write_vulkan(prefix, headers=313, loader="lib/x86_64-linux-gnu/libvulkan.so"):
    write(prefix / "include/vulkan/vulkan_core.h", f"#define VK_HEADER_VERSION {headers}\n")
    write(prefix / "bin/glslc", mode=0o755)
    for name in ("include/vulkan/vulkan.hpp", "include/spirv/unified1/spirv.hpp", loader):
        write(prefix / name)


def write_rocm(root, version=(6, 4), cards="gfx1102 gfx1036"):
    for header in rocm.HEADERS:
        text = "#define HIP_VERSION_MAJOR {}\n#define HIP_VERSION_MINOR {}\n".format(*version)
        write(root / "include" / header, text)
    write(root / "llvm/bin/clang++", mode=0o755)
    write(root / "llvm/bin/amdgpu-arch", f"#!/bin/sh\necho {cards}\n", 0o755)
    write(root / "lib/rocblas/library/TensileLibrary_lazy_gfx1102.dat")


def built(given=None):
    defines = gpu.choose(given or {}).defines
    return [name for name in gpu.SWITCHES if defines[name] == "ON"]


def test_this_system_lists_its_cards():
    assert set(pci_gpus.vendors()) <= {"NVIDIA", "AMD", "Intel"}
    assert vulkan_tools.install_command("AMD").split()[0] in ("sudo", "curl", "winget")


@pytest.mark.parametrize(
    ("cards", "vendors"),
    [
        ([], []),
        ([INTEL_BUILT_IN, "15ad:0405"], []),
        ([INTEL_BUILT_IN, ARC], ["Intel"]),
        ([INTEL_BUILT_IN, RADEON], ["AMD"]),
        ([RADEON, GEFORCE], ["NVIDIA", "AMD"]),
    ],
)
def test_the_cards_are_found(cards, vendors, plug_in):
    plug_in(*cards)
    assert pci_gpus.vendors() == vendors


@pytest.mark.parametrize("card", [RADEON, ARC])
def test_without_tools_the_install_and_a_load_give_one_command(card, plug_in, load, tmp_path):
    plug_in(card)
    command = "winget install Khronos" if rocm.ON_WINDOWS else "sudo apt install glslc"
    choice = gpu.choose({})
    assert not built() and choice.is_warning and command in choice.reason
    with pytest.warns(RuntimeWarning, match=command):
        load("qwen3moe")


def test_a_quiet_installer_still_shows_the_command(on_linux, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "TERMINAL", terminal := tmp_path / "terminal")
    build_wheel = backend._building_hook(lambda *_: "a.whl", compiles=True)
    assert build_wheel("dist") == "a.whl" and not terminal.exists()
    on_linux(RADEON)
    assert build_wheel("dist") == "a.whl" and "sudo apt install glslc" in terminal.read_text()


@pytest.mark.parametrize(
    ("release", "command"),
    [
        ({"ID": "ubuntu", "ID_LIKE": "debian", "VERSION_ID": "24.04"}, "sudo apt"),
        ({"ID": "linuxmint", "ID_LIKE": "ubuntu", "VERSION_ID": "22.1"}, "sudo apt"),
        ({"ID": "debian", "VERSION_ID": "12"}, "VulkanSDK"),  # its headers are too old
        ({"ID": "fedora", "VERSION_ID": "43"}, "sudo dnf"),
        ({"ID": "rocky", "ID_LIKE": "rhel centos fedora"}, "VulkanSDK"),
        ({"ID": "cachyos", "ID_LIKE": "arch"}, "vulkan-intel"),
        ({"ID": "opensuse-tumbleweed", "ID_LIKE": "opensuse suse"}, "libvulkan_intel"),
        ({"ID": "nixos"}, "VulkanSDK"),
    ],
)
def test_the_command_suits_the_distribution(release, command, on_linux, monkeypatch):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: release)
    assert command in vulkan_tools.install_command("Intel")


@pytest.mark.parametrize(
    ("folder", "loader"),
    [
        ("usr", "lib/x86_64-linux-gnu/libvulkan.so"),
        ("usr", "lib64/libvulkan.so"),
        ("VulkanSDK/1.4.313.0", "Lib/vulkan-1.lib"),
        (f"VulkanSDK/1.4.341.0/{platform.machine()}", "lib/VulkanLoader/lib/libvulkan.so"),
    ],
)
def test_vulkans_tools_are_used_with_no_flag(folder, loader, plug_in, tmp_path):
    write_vulkan(tmp_path / folder, loader=loader)
    plug_in()
    assert not built()
    plug_in(ARC)
    assert built() == ["GGML_VULKAN"]
    assert Path(gpu.choose({}).defines["Vulkan_LIBRARY"]) == tmp_path / folder / loader
    assert unused_gpu([]).endswith(
        "Intel GPU: install llamahybrid again with --force-reinstall --no-cache-dir"
    )


def test_tools_that_would_fail_the_build_are_not_used(on_linux, tmp_path, monkeypatch):
    on_linux(RADEON)
    monkeypatch.setenv("VULKAN_SDK", str(tmp_path / "removed"))
    write_vulkan(tmp_path / "usr", headers=239)
    assert not built()
    write_vulkan(tmp_path / "usr")
    (tmp_path / "usr/include/spirv/unified1/spirv.hpp").unlink()
    assert not built()


def test_rocm_is_built_for_the_cards_that_it_has_kernels_for(plug_in, tmp_path):
    plug_in(RADEON)
    write_rocm(root := tmp_path / "opt/rocm")
    defines = gpu.choose({}).defines
    assert built() == ["GGML_HIP"] and defines["GPU_TARGETS"] == "gfx1102"
    compiler = "CMAKE_C_COMPILER" if rocm.ON_WINDOWS else "CMAKE_HIP_COMPILER"
    assert defines[compiler] == f"{root}/llvm/bin/clang{'' if rocm.ON_WINDOWS else '++'}"
    write_vulkan(tmp_path / "usr")
    assert built() == ["GGML_VULKAN" if rocm.ON_WINDOWS else "GGML_HIP"]


@pytest.mark.parametrize("facts", [{"version": (5, 7)}, {"cards": "gfx1031"}, {"cards": ""}])
def test_a_rocm_that_cannot_drive_the_card_yields_to_vulkan(facts, on_linux, tmp_path):
    on_linux(RADEON)
    write_rocm(tmp_path / "opt/rocm", **facts)
    write_vulkan(tmp_path / "usr")
    assert built() == ["GGML_VULKAN"]


def test_cmake_args_and_an_nvidia_card_win(on_linux, tmp_path):
    on_linux(RADEON)
    write_rocm(tmp_path / "opt/rocm")
    write_vulkan(tmp_path / "usr")
    assert built({"GGML_CUDA": "OFF"}) == built({"GGML_HIP": "0", "GGML_VULKAN": "0"}) == []
    assert built({"GGML_HIP": "OFF"}) == built({"GGML_VULKAN": "1"}) == ["GGML_VULKAN"]
    assert "GPU_TARGETS" not in gpu.choose({"GPU_TARGETS": "gfx1030"}).defines
    write_nvidia_smi(tmp_path / "bin")
    assert built()[0] == "GGML_CUDA" and built({"GGML_HIP": "ON"}) == ["GGML_HIP"]


@pytest.mark.parametrize(
    ("failing", "cure"),
    [("HIP", "ROCm fails (why)"), ("VULKAN", "Vulkan fails (why)"), ("CUDA", "apt install glslc")],
)
def test_a_backend_that_fails_on_an_amd_card_is_explained(failing, cure, on_linux, monkeypatch):
    on_linux(RADEON)
    monkeypatch.setattr(backends, "problems", lambda: {failing: "why"})
    assert cure in unused_gpu([])

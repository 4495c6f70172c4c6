"""Chooses the GPU backend: CUDA, ROCm, Vulkan or none.

Run as a module, it prints what a build without isolation must install first.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace

from buildsystem import cuda, cuda_wheels, rocm
from buildsystem.choice import WHEELS, Choice, RefusalError, is_on, native_module, users_defines

nvidia = cuda.nvidia
pci_gpus = native_module("pci_gpus")
vulkan_tools = native_module("vulkan_tools")
# Each is always given to CMake, whose cache would otherwise keep an earlier build's choice.
SWITCHES = ("GGML_CUDA", WHEELS, "GGML_HIP", "GGML_VULKAN")
OTHER_BACKENDS = ("GGML_VULKAN", "GGML_HIP", "GGML_SYCL", "GGML_MUSA")


def choose(given: Mapping[str, str]) -> Choice:
    """`given` holds the user's own defines, which are never overridden."""
    choice = _choose(given)
    defines = dict.fromkeys(SWITCHES, "OFF") | choice.defines
    ours = {name: value for name, value in defines.items() if name not in given}
    theirs = {name: "ON" if is_on(given[name]) else "OFF" for name in SWITCHES if name in given}
    return replace(choice, defines=ours | theirs)


def _choose(given: Mapping[str, str]) -> Choice:
    if is_on(given.get("GGML_CUDA")):
        return cuda.choose(given, [] if cuda.ARCHITECTURES in given else _nvidia_cards()[0])
    if is_on(given.get("GGML_HIP")) and (choice := rocm.choose(given)):
        return choice
    if is_on(given.get("GGML_VULKAN")) and (choice := _vulkan("Vulkan, as asked")):
        return replace(choice, needs_ninja=False)  # the user's compiler may not be Microsoft's
    if "GGML_CUDA" in given or any(is_on(given.get(name)) for name in OTHER_BACKENDS):
        return Choice({}, "building without CUDA, as asked")
    cards, why_none = _nvidia_cards()
    if cards:
        return cuda.choose(given, cards)
    vendors = pci_gpus.vendors()
    if others := [vendor for vendor in vendors if vendor != "NVIDIA"]:
        return _for_amd_or_intel(others[0], given)
    return Choice({}, f"building without CUDA, as {why_none}", is_warning=bool(vendors))


def _nvidia_cards() -> tuple[list[object], str]:
    """With the reason, if there are none."""
    try:
        return nvidia.cards(), "there is no NVIDIA driver"
    except nvidia.DriverError as error:
        return [], f"nvidia-smi says: {error}"


def _vulkan(target: str) -> Choice | None:
    if not (tools := vulkan_tools.find()):
        return None
    defines = {
        "GGML_VULKAN": "ON",
        "Vulkan_GLSLC_EXECUTABLE": tools.glslc.as_posix(),
        "Vulkan_INCLUDE_DIR": (tools.prefix / "include").as_posix(),
        "Vulkan_LIBRARY": tools.loader.as_posix(),
        "SPIRV-Headers_ROOT": tools.prefix.as_posix(),
    }
    # MSBuild cannot handle the long paths of the shader generator's build.
    return Choice(defines, f"building for {target}, with {tools.prefix}", needs_ninja=True)


def _for_amd_or_intel(vendor: str, given: Mapping[str, str]) -> Choice:
    with_rocm = rocm.choose(given) if vendor == "AMD" and "GGML_HIP" not in given else None
    with_vulkan = None if "GGML_VULKAN" in given else _vulkan(f"the {vendor} GPU through Vulkan")
    # On Windows, ROCm's compiler would have to build all of the package.
    if choice := (with_vulkan or with_rocm) if rocm.ON_WINDOWS else (with_rocm or with_vulkan):
        return choice
    if "GGML_VULKAN" in given:
        return Choice({}, "building without Vulkan, as asked")
    reason = (
        f"building for the CPU alone. For the {vendor} GPU, get Vulkan's build tools with "
        f"`{vulkan_tools.install_command(vendor)}`, then install llamahybrid again with "
        "--force-reinstall --no-cache-dir"
    )
    return Choice({}, reason, is_warning=True)


if __name__ == "__main__":
    try:
        print(*cuda_wheels.TO_BUILD * choose(users_defines({})).uses_wheels)
    except RefusalError as refusal:
        sys.exit(f"llamahybrid: {refusal}")

"""Says why a GPU goes unused, and what cures that."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence

from llamahybrid._native import backends, devices, nvidia
from llamahybrid._planning.hardware import SYSTEM

PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD"}


def gpu_vendor() -> str | None:
    """By what the system says, whatever this build can use."""
    if shutil.which("nvidia-smi"):
        return "NVIDIA"
    found = {path.read_text().strip() for path in SYSTEM.glob("sys/class/drm/card*/device/vendor")}
    return next((name for code, name in PCI_VENDORS.items() if code in found), None)


def unused_gpu(gpus: Sequence[devices.Gpu]) -> str | None:
    """What stands between the user and their GPU."""
    problems = backends.problems()
    if gpus:
        slower = "CUDA" in problems and gpus[0].name.startswith("Vulkan")
        return f"running on Vulkan, as {_cuda_obstacle(problems['CUDA'])}" if slower else None
    vendor = gpu_vendor()
    if "CUDA" in problems or (vendor == "NVIDIA" and not problems):
        return f"running on the CPU, as {_cuda_obstacle(problems.get('CUDA'))}"
    if problems:
        return (
            f"running on the CPU, as Vulkan fails ({problems['VULKAN']}): install the GPU's driver"
        )
    return vendor and (
        f"this build cannot use the {vendor} GPU: install the Vulkan SDK, "
        'then llamahybrid again with CMAKE_ARGS="-DGGML_VULKAN=ON"'
    )


def _cuda_obstacle(problem: str | None) -> str:
    """`problem` is the CUDA backend's, if there is one."""
    try:
        cards = nvidia.cards()
    except nvidia.DriverError as error:
        return f"NVIDIA's driver does not work ({error}): restart the machine, or install it again"
    if not cards:
        return "CUDA finds no NVIDIA driver: install one, or in a container pass the GPU in"
    if problem and "cublas" in problem.lower():
        return f'CUDA lacks cuBLAS ({problem}): pip install "nvidia-cublas>=13,<14"'
    if problem and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides the GPU: unset it"
    return nvidia.obstacle(cards) or (
        (f"the CUDA backend is of no use ({problem})" if problem else "this build has no CUDA")
        + f": install llamahybrid again with --force-reinstall --no-cache-dir, which builds for the {cards[0].name}"
    )

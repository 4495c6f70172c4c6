"""Says why a GPU goes unused, and what cures that."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence

from llamahybrid._native import backends, devices, nvidia, pci_gpus, vulkan_tools

REINSTALL = "install llamahybrid again with --force-reinstall --no-cache-dir"


def gpu_vendor() -> str | None:
    """By what the system says, whatever this build can use."""
    return "NVIDIA" if shutil.which("nvidia-smi") else next(iter(pci_gpus.vendors()), None)


def unused_gpu(gpus: Sequence[devices.Gpu]) -> str | None:
    """What stands between the user and their GPU."""
    problems = backends.problems()
    if gpus:
        slower = "CUDA" in problems and gpus[0].name.startswith("Vulkan")
        is_loss = slower and gpu_vendor() not in ("AMD", "Intel")
        return f"running on Vulkan, as {_cuda_obstacle(problems['CUDA'])}" if is_loss else None
    vendor = gpu_vendor()
    if vendor not in ("AMD", "Intel") and ("CUDA" in problems or (vendor and not problems)):
        return f"running on the CPU, as {_cuda_obstacle(problems.get('CUDA'))}"
    if "HIP" in problems:
        return f"running on the CPU, as ROCm fails ({problems['HIP']}): {_rocm_cure()}"
    if "VULKAN" in problems:
        return (
            f"running on the CPU, as Vulkan fails ({problems['VULKAN']}): install the GPU's driver"
        )
    if not vendor:
        return None
    cure = REINSTALL
    if not vulkan_tools.find():
        command = vulkan_tools.install_command(vendor)
        cure = f"get Vulkan's build tools with `{command}`, then {cure}"
    return f"running on the CPU, as this build cannot use the {vendor} GPU: {cure}"


def _rocm_cure() -> str:
    device = pci_gpus.SYSTEM / "dev/kfd"
    if device.exists() and not os.access(device, os.R_OK | os.W_OK):
        return "run `sudo usermod -aG render,video $USER`, and log in again"
    return f"install the GPU's driver, or if ROCm has changed, {REINSTALL}"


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
        + f": {REINSTALL}, which builds for the {cards[0].name}"
    )

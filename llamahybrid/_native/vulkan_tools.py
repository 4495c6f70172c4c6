"""What the Vulkan backend is built with: where it is, or the command that gets it.

The build loads this file by its path, so it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

SYSTEM, PLATFORM = Path(os.environ.get("SYSTEMDRIVE", "") + "/"), sys.platform
OLDEST_HEADERS = 275  # of 1.3.275, which Ubuntu 24.04 has; 1.4 goes on counting
LOADERS = ("Lib/vulkan-1.lib", "lib*/libvulkan.so", "lib/*/libvulkan.so", "lib/*/lib/libvulkan.so")
# By the ID in /etc/os-release. Each gets the driver too.
COMMANDS = {
    "debian": "sudo apt install glslc libvulkan-dev spirv-headers mesa-vulkan-drivers",
    "fedora": "sudo dnf install glslc vulkan-loader-devel spirv-headers-devel mesa-vulkan-drivers",
    "arch": "sudo pacman -S shaderc vulkan-headers vulkan-icd-loader spirv-headers vulkan-{driver}",
    "suse": "sudo zypper install shaderc vulkan-devel spirv-headers libvulkan_{driver}",
}
OLDEST_RELEASES = {"debian": 13, "ubuntu": 24, "pop": 24, "linuxmint": 22}  # with such headers
SDK_FOR_WINDOWS = "winget install KhronosGroup.VulkanSDK"
SDK_FOR_LINUX = (
    "curl -L https://sdk.lunarg.com/sdk/download/latest/linux/vulkan-sdk.tar.xz"
    ' | tar -xJ --one-top-level="$HOME/VulkanSDK"'
)


class Tools(NamedTuple):
    prefix: Path
    glslc: Path
    loader: Path


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def _prefixes() -> list[Path]:
    """The SDK's own folders count, as a terminal that was open at its install lacks VULKAN_SDK."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111, as Path's raises for a user without one
    sdks = [*SYSTEM.glob("VulkanSDK/*"), *home.glob(f"VulkanSDK/*/{platform.machine() or '*'}")]
    sdks.sort(key=lambda path: _numbers(str(path)), reverse=True)
    named, glslc = os.environ.get("VULKAN_SDK"), shutil.which("glslc")
    return [
        *([Path(named)] if named else []),
        *([Path(glslc).resolve().parent.parent] if glslc else []),
        *sdks,
        SYSTEM / "usr",
    ]


def _tools_in(prefix: Path) -> Tools | None:
    with contextlib.suppress(OSError):
        header = (prefix / "include/vulkan/vulkan_core.h").read_text(errors="replace")
        version = re.search(r"#define VK_HEADER_VERSION (\d+)", header)
        glslc = shutil.which("glslc", path=prefix / "bin") or shutil.which("glslc")
        loader = next((path for pattern in LOADERS for path in prefix.glob(pattern)), None)
        needed = ("vulkan/vulkan.hpp", "spirv/unified1/spirv.hpp", "spirv-headers/spirv.hpp")
        has_cpp, *has_spirv = ((prefix / "include" / name).exists() for name in needed)
        is_recent = version and int(version[1]) >= OLDEST_HEADERS
        if is_recent and has_cpp and any(has_spirv) and glslc and loader:
            return Tools(prefix, Path(glslc), loader)
    return None


def find() -> Tools | None:
    """Only a whole set, since a build that then failed would leave the user with nothing."""
    return next(filter(None, map(_tools_in, _prefixes())), None)


def install_command(vendor: str) -> str:
    if PLATFORM == "win32":
        return SDK_FOR_WINDOWS
    try:
        facts = platform.freedesktop_os_release()
    except OSError:
        facts = {}
    name, release = facts.get("ID", ""), _numbers(facts.get("VERSION_ID", ""))
    like = facts.get("ID_LIKE", "").split()
    # Red Hat's family calls itself like Fedora, and lacks some of these packages.
    if "rhel" in (name, *like) or (release and release[0] < OLDEST_RELEASES.get(name, 0)):
        return SDK_FOR_LINUX
    families = ["debian" if each == "ubuntu" else each for each in (name, *like)]
    command = next((COMMANDS[each] for each in families if each in COMMANDS), SDK_FOR_LINUX)
    return command.format(driver="intel" if vendor == "Intel" else "radeon")

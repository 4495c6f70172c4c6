"""The graphics cards that the system lists, whatever this build can use.

The build loads this file by its path, so it imports only the standard library.
"""

from __future__ import annotations

import ctypes
import re
import sys
from pathlib import Path
from typing import Any

SYSTEM, PLATFORM = Path("/"), sys.platform
VENDORS = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x8086: "Intel"}
# The high byte of the device id of Data Center Max, Iris Xe MAX, Arc A and Arc B. Intel's other
# ids are graphics built into a processor, which nearly every laptop has and few would gain from.
INTEL_CARDS = (0x0B, 0x49, 0x56, 0xE2)
DISPLAY_CLASS = "{4d36e968-e325-11ce-bfc1-08002be10318}"
PRESENT_IN_CLASS = 0x100 | 0x200  # CM_GETIDLIST_FILTER_PRESENT and CM_GETIDLIST_FILTER_CLASS


def _linux_ids() -> list[tuple[str, str]]:
    return [
        (vendor.read_text(), vendor.with_name("device").read_text())
        for vendor in SYSTEM.glob("sys/class/drm/card*/device/vendor")
    ]


def _windows_ids() -> list[tuple[str, str]]:
    """As Device Manager lists them. The registry would also name cards that have been taken out."""
    manager: Any = ctypes.CDLL("cfgmgr32")
    size = ctypes.c_ulong()
    manager.CM_Get_Device_ID_List_SizeW(ctypes.pointer(size), DISPLAY_CLASS, PRESENT_IN_CLASS)
    listed = ctypes.create_unicode_buffer(size.value)
    manager.CM_Get_Device_ID_ListW(DISPLAY_CLASS, listed, size.value, PRESENT_IN_CLASS)
    return re.findall(r"(?i)PCI\\VEN_([0-9A-F]{4})&DEV_([0-9A-F]{4})", "".join(listed[:]))


def vendors() -> list[str]:
    """Of the cards that can run a model, in the order of VENDORS."""
    ids = _windows_ids() if PLATFORM == "win32" else _linux_ids()
    cards = [(VENDORS.get(int(vendor, 16)), int(device, 16)) for vendor, device in ids]
    found = {name for name, device in cards if name != "Intel" or device >> 8 in INTEL_CARDS}
    return [name for name in VENDORS.values() if name in found]

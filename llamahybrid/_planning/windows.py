"""What Windows knows of its cores and its commit limit, and psutil does not tell."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

import psutil

MIB, GIB = 1 << 20, 1 << 30
RELATION_PROCESSOR_CORE = 0
CORE_RECORD = struct.Struct("<4xIxB22xQH")  # of SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX
MEMORY_STATUS = struct.Struct("<8xQ8xQQ24x")  # MEMORYSTATUSEX
MEMORY_SETTINGS = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"


class Core(NamedTuple):
    efficiency_class: int  # a faster core has a higher one
    mask: int
    group: int


class MemoryStatus(NamedTuple):
    ram: int
    commit_limit: int  # the RAM, and the page files at their present size
    uncommitted: int


def _call(function: str, *arguments: object) -> bool:
    if sys.platform != "win32":
        raise NotImplementedError
    return bool(getattr(ctypes.windll.kernel32, function)(*arguments))


def _cores() -> Iterator[Core]:
    function, size = "GetLogicalProcessorInformationEx", ctypes.c_uint32()
    _call(function, RELATION_PROCESSOR_CORE, None, ctypes.byref(size))
    records, at = ctypes.create_string_buffer(size.value), 0
    if not _call(function, RELATION_PROCESSOR_CORE, records, ctypes.byref(size)):
        raise OSError("Windows does not list the processor's cores; set n_threads")
    while at < size.value:
        length, *fields = CORE_RECORD.unpack_from(records, at)
        yield Core(*fields)
        at += length


def performance_cores() -> int:
    """The fastest kind among those that this process may use."""
    cores = list(_cores())
    if not any(core.group for core in cores):  # an affinity mask covers one group of 64
        allowed = sum(1 << cpu for cpu in psutil.Process().cpu_affinity() or ())
        cores = [core for core in cores if core.mask & allowed]
    classes = [core.efficiency_class for core in cores]
    return classes.count(max(classes, default=0))


def _memory_status() -> MemoryStatus:
    status = ctypes.create_string_buffer(struct.pack("<I", MEMORY_STATUS.size), MEMORY_STATUS.size)
    if not _call("GlobalMemoryStatusEx", status):
        raise OSError("Windows does not tell how much memory is free")
    return MemoryStatus(*MEMORY_STATUS.unpack(status))


def _page_files() -> list[str]:
    r"""Each is like `C:\pagefile.sys 4096 8192`, in MiB. Without sizes, or with zeros, Windows chooses."""
    if sys.platform != "win32":
        raise NotImplementedError
    import winreg

    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, MEMORY_SETTINGS) as key:
            value = winreg.QueryValueEx(key, "PagingFiles")[0]
    except OSError:
        return []
    return [value] if isinstance(value, str) else list(value or ())  # a script may store one line


def committable() -> int:
    """The memory that Windows can still promise, once its page files have grown as far as they may."""
    status, largest, free_disk = _memory_status(), 0, 0
    for path, *sizes in filter(None, map(str.split, _page_files())):
        try:
            disk = psutil.disk_usage(path[:3].replace("?:", os.environ.get("SYSTEMDRIVE", "C:")))
        except OSError:  # a drive that has gone
            continue
        chosen = int(sizes[-1]) * MIB if sizes and sizes[-1].isdecimal() else 0
        largest += chosen or min(max(3 * status.ram, 4 * GIB), disk.total // 8)
        free_disk += disk.free
    growth = largest - (status.commit_limit - status.ram)
    return status.uncommitted + max(0, min(growth, free_disk))

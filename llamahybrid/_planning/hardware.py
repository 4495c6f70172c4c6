"""Facts about the host."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

SYSTEM = Path("/")


@dataclass(frozen=True)
class Ram:
    total: int
    available: int
    with_swap: int


def _read(path: str) -> str:
    try:
        return (SYSTEM / path).read_text(errors="replace")
    except OSError:
        return ""


def _cgroups() -> list[str]:
    """The folders of this process's control group and of each one above it."""
    own = Path(_read("proc/self/cgroup").rpartition("0::/")[2].strip())
    return [f"sys/fs/cgroup/{group}" for group in (own, *own.parents)]


def _cgroup_limits(*files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group."""
    for group in _cgroups():
        with contextlib.suppress(ValueError):  # "max"
            numbers = [int(word) for file in files for word in _read(f"{group}/{file}").split()]
            if numbers and numbers[0] > 0:
                yield numbers


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        limits.append(len({_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)}))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        limits += [numbers[0] // numbers[-1] for numbers in _cgroup_limits(*files)]
    return max(1, min(limits))


def _container_memory() -> Iterator[tuple[int, int]]:
    """Each control group's limit, and what it has left. Cached files can make room."""
    for limit, used, stat, cached in (
        ("memory.max", "memory.current", "memory.stat", "(?:in)?active_file"),
        (
            "memory/memory.limit_in_bytes",
            "memory/memory.usage_in_bytes",
            "memory/memory.stat",
            "total_(?:in)?active_file",
        ),
    ):
        for group in _cgroups():
            if (most := _read(f"{group}/{limit}").strip()).isdecimal():
                files = sum(map(int, re.findall(rf"(?m)^{cached} (\d+)", _read(f"{group}/{stat}"))))
                yield int(most), int(most) - int(_read(f"{group}/{used}") or 0) + files


def _swap() -> int:
    try:
        return psutil.swap_memory().total
    except (RuntimeError, OSError):  # Windows, with its performance counters off
        return 0


def ram() -> Ram:
    """Within the container's limit."""
    memory = psutil.virtual_memory()
    totals, left = zip((memory.total, memory.available), *_container_memory(), strict=True)
    return Ram(min(totals), max(0, min(*totals, *left)), min(totals) + _swap())


def cpu_name() -> str:
    named = re.search(r"model name\s*: (.*)", _read("proc/cpuinfo"))
    return named[1] if named else platform.processor() or platform.machine()

"""Facts about the host."""

from __future__ import annotations

import contextlib
import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from llamahybrid._planning import windows

SYSTEM, PLATFORM = Path("/"), sys.platform
PERFORMANCE_CAPACITY = 0.75  # of the fastest core's; ARM's efficiency cores have less


@dataclass(frozen=True)
class Ram:
    total: int
    available: int
    with_swap: int
    # Windows's own limits. VRAM, and all RAM that is not a mapped file, count against the first.
    committable: float = math.inf
    pinnable: float = math.inf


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


def _cpus_in(listing: str) -> set[int]:
    """Linux writes them like `0-3,8`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", listing)
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _linux_performance_cores() -> int:
    def fact(cpu: int, name: str) -> str:
        return _read(f"sys/devices/system/cpu/cpu{cpu}/{name}").strip()

    allowed = set(os.sched_getaffinity(0))
    cpus = allowed - _cpus_in(_read("sys/devices/cpu_atom/cpus")) or allowed  # Intel's
    capacities = {cpu: int(fact(cpu, "cpu_capacity") or 0) for cpu in cpus}
    least = PERFORMANCE_CAPACITY * max(capacities.values())
    fast = [cpu for cpu in cpus if capacities[cpu] >= least]
    return len({fact(cpu, "topology/thread_siblings_list") or cpu for cpu in fast})


def _macos_efficiency_cores() -> int:
    listed = subprocess.run([SYSTEM / "usr/sbin/sysctl", "hw"], capture_output=True, text=True)
    facts = dict(re.findall(r"(?m)^hw\.(perflevel\S+): (.*)", listed.stdout))
    levels = [key.removesuffix(".name") for key, value in facts.items() if value == "Efficiency"]
    return sum(int(facts[f"{level}.physicalcpu"]) for level in levels)


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota.

    Efficiency cores are left out, as the others would wait for them at every barrier.
    """
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if PLATFORM == "win32":
        limits.append(windows.performance_cores())
    elif PLATFORM == "darwin":
        limits.append(limits[0] - _macos_efficiency_cores())
    elif hasattr(os, "sched_getaffinity"):
        limits.append(_linux_performance_cores())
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
    limits = (windows.committable(), memory.total / 2) if PLATFORM == "win32" else ()
    return Ram(min(totals), max(0, min(*totals, *left)), min(totals) + _swap(), *limits)


def cpu_name() -> str:
    named = re.search(r"model name\s*: (.*)", _read("proc/cpuinfo"))
    return named[1] if named else platform.processor() or platform.machine()

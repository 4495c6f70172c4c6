"""Cores and memory limits, against stand-ins for each system's answers."""

import ctypes
import os
import struct
from types import SimpleNamespace

import psutil
import pytest

from llamahybrid._cli import server_command
from llamahybrid._planning import hardware, windows

GIB = 1 << 30


@pytest.fixture
def system(tmp_path, monkeypatch):
    """system("linux", n_cores, {path: text})"""

    def stand_in(platform, n_cores, files):
        for name, text in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
            path.chmod(0o755)
        monkeypatch.setattr(hardware, "SYSTEM", tmp_path)
        monkeypatch.setattr(hardware, "PLATFORM", platform)
        monkeypatch.setattr(psutil, "cpu_count", lambda logical: n_cores)

    return stand_in


def by_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


SIBLINGS = "topology/thread_siblings_list"
SIX_PAIRS = [f"{cpu & ~1}-{cpu | 1}" for cpu in range(12)]
RAPTOR_LAKE = by_cpu(SIBLINGS, [*SIX_PAIRS, *range(12, 20)]) | {
    "sys/devices/cpu_atom/cpus": "12-19"
}
ARROW_LAKE = by_cpu(SIBLINGS, range(14)) | {"sys/devices/cpu_atom/cpus": "2-9,13"}


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (RAPTOR_LAKE, range(20), 6),
        (RAPTOR_LAKE, range(8, 20), 2),
        (RAPTOR_LAKE, range(12, 20), 8),
        (ARROW_LAKE, range(14), 5),
        (by_cpu("cpu_capacity", [414] * 4 + [870] * 3 + [1024]), range(8), 4),
        (by_cpu(SIBLINGS, SIX_PAIRS), range(12), 6),
    ],
)
def test_linuxs_efficiency_cores_get_no_thread(files, allowed, expected, system, monkeypatch):
    system("linux", 14, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    assert hardware.usable_cores() == expected


@pytest.mark.skipif(os.name != "posix", reason="its stand-in is a shell script")
@pytest.mark.parametrize(
    ("levels", "expected"),
    [({"Performance": 8, "Efficiency": 4}, 8), ({"Super": 4, "Performance": 8}, 12), ({}, 12)],
)
def test_macos_efficiency_cores_get_no_thread(levels, expected, system):
    lines = [
        f"echo hw.perflevel{level}.physicalcpu: {count}; echo hw.perflevel{level}.name: {name}"
        for level, (name, count) in enumerate(levels.items())
    ]
    system("darwin", 12, {"usr/sbin/sysctl": "\n".join(["#!/bin/sh", *lines])})
    assert hardware.usable_cores() == expected


def core_record(efficiency_class, mask, group=0):
    processor = struct.pack("<BB20sH", mask.bit_count() > 1, efficiency_class, b"", 1)
    return struct.pack("<II", 0, 48) + processor + struct.pack("<QH6s", mask, group, b"")


SIX_AND_EIGHT = [core_record(1, 3 << cpu) for cpu in range(0, 12, 2)]
SIX_AND_EIGHT += [core_record(0, 1 << cpu) for cpu in range(12, 20)]


@pytest.mark.parametrize(
    ("records", "allowed", "expected"),
    [
        (SIX_AND_EIGHT, range(20), 6),
        (SIX_AND_EIGHT, range(8, 20), 2),
        (SIX_AND_EIGHT, range(12, 20), 8),
        ([core_record(0, 1 << cpu, group) for group in (0, 1) for cpu in range(7)], [], 14),
    ],
)
def test_windows_efficiency_cores_get_no_thread(records, allowed, expected, system, monkeypatch):
    def list_cores(_function, _relation, into, size):
        ctypes.cast(size, ctypes.POINTER(ctypes.c_uint32))[0] = 48 * len(records)
        if into:
            into.raw = b"".join(records)
        return bool(into)

    system("win32", 14, {})
    monkeypatch.setattr(windows, "_call", list_cores)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: allowed, raising=False)
    assert hardware.usable_cores() == expected


@pytest.mark.parametrize("flags", [[], ["--fit", "off"]], ids=["planned", "by hand"])
def test_the_server_gets_the_same_threads(flags, system, tiny, monkeypatch):
    system("linux", 14, RAPTOR_LAKE)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(20), raising=False)
    command, _ = server_command.launch(["-m", str(tiny("qwen3moe")), "-c", "256", *flags])
    assert command[command.index("-t") + 1] == "6"


@pytest.mark.parametrize("budget", ["--moe-ram-mib", "--moe-pinned-mib"])
def test_a_budget_turns_the_mapping_off_for_a_server_placed_by_hand(budget, tiny):
    command, _ = server_command.launch(["-m", str(tiny("qwen3moe")), "--fit", "off", budget, "1"])
    assert command[command.index("--load-mode") + 1] == "none" and budget in command


@pytest.mark.parametrize(
    ("page_files", "free_disk_gib", "expected_gib"),
    [
        ([], 500, 10),
        (["", " "], 500, 10),
        ([r"C:\pagefile.sys 2048 2048"], 500, 10),
        ([r"C:\pagefile.sys 2048 8192"], 500, 16),
        ([r"?:\pagefile.sys"], 500, 10 + 3 * 16 - 2),
        ([r"C:\pagefile.sys 0 0"], 3, 13),
        ([r"D:\pagefile.sys 0 0"], 50, 10 + 64 / 8 - 2),
        ([r"E:\pagefile.sys 0 0"], 500, 10),
    ],
)
def test_the_commit_limit_counts_what_page_files_may_grow_by(
    page_files, free_disk_gib, expected_gib, system, monkeypatch
):
    def memory_status(_function, into):
        assert into.raw[:4] == struct.pack("<I", 64)
        into.raw = struct.pack("<II7Q", 64, 40, *(n * GIB for n in (16, 9, 18, 10, 99, 98, 0)))
        return True

    def disk_usage(drive):
        if not (gib := {"C:\\": 1000, "D:\\": 64}.get(drive)):
            raise FileNotFoundError(drive)
        return SimpleNamespace(total=gib * GIB, free=free_disk_gib * GIB)

    system("win32", 8, {})
    monkeypatch.delenv("SYSTEMDRIVE", raising=False)
    monkeypatch.setattr(windows, "_call", memory_status)
    monkeypatch.setattr(windows, "_page_files", lambda: page_files)
    monkeypatch.setattr(psutil, "disk_usage", disk_usage)
    ram = hardware.ram()
    assert (ram.committable, ram.pinnable) == (expected_gib * GIB, ram.total / 2)

"""`llamahybrid doctor`: what stands between the user and their GPU, and what a bug report needs."""

from __future__ import annotations

import dataclasses
import json
import math
import platform
from collections.abc import Sequence

from llamahybrid import __version__, _llama_cpp
from llamahybrid._cli import flags
from llamahybrid._native import LIBRARY_FOLDER, backends, devices, kernels, llama
from llamahybrid._planning import hardware
from llamahybrid._planning.gpu_advice import unused_gpu
from llamahybrid._planning.machine import Machine
from llamahybrid._store.folders import cache_folder

# What each rate means to someone who wants a faster model.
MEANINGS = {
    "ram_gbps": "GB/s of RAM bandwidth, which limits cache misses",
    "fused_gbps": "GB/s of experts through our CPU kernels",
    "stock_gbps": "GB/s of experts through llama.cpp's CPU kernels",
    "batch_gbps": "GB/s of experts for each further token in prefill",
    "link_gbps": "GB/s over PCIe, which sets the speed of prefill",
    "pageable_gbps": "GB/s over PCIe from memory that is not pinned",
    "vram_gbps": "GB/s of VRAM bandwidth, which limits the GPU",
    "tflops": "TFLOPS of the GPU, which limit a long prefill",
    "kernel_us": "microseconds for the smallest GPU kernel",
    "round_trip_us": "microseconds to run a kernel and wait for it",
    "copy_us": "microseconds to copy a layer's input to the CPU",
    "launch_us": "microseconds to launch a layer's kernels",
    "hand_over_us": "microseconds for each layer's CPU-GPU sync",
}


def main(arguments: Sequence[str]) -> None:
    parser = flags.new_parser("doctor", "--json")
    parser.add_argument("--rpc", metavar="HOST:PORT,...", help="include these ggml RPC servers")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(arguments)

    machine = Machine.here(args.rpc)
    rates = dataclasses.asdict(machine.probe())
    report = {
        "build": {
            "llamahybrid": __version__,
            "llama-cpp-python": _llama_cpp.__version__,
            "backends": backends.names(),
            **{f"{name.lower()}_problem": why for name, why in backends.problems().items()},
            "features": llama.llama_print_system_info().decode().strip(" |"),
            "libraries": str(LIBRARY_FOLDER),
        },
        "host": {
            "system": platform.platform(),
            "python": platform.python_version(),
            "cpu": hardware.cpu_name(),
            "expert_kernels": kernels.in_use(),
            "cores": machine.n_threads,
            "ram_mib": machine.ram.total >> 20,
            "available_mib": machine.ram.available >> 20,
            "cache_folder": str(cache_folder("")),
        },
        "devices": {
            gpu.name: {
                "description": gpu.description,
                "free_mib": gpu.free_bytes >> 20,
                "total_mib": gpu.total_bytes >> 20,
            }
            for gpu in machine.gpus
        },
        "rates": {"kind": devices.kind_of_figures()}
        | {name: round(rate, 2) for name, rate in rates.items() if 0 < rate < math.inf},
    }
    advice = unused_gpu(machine.gpus)
    if args.json:
        print(json.dumps(report | {"advice": advice}, indent=2))
        return
    for section, rows in report.items():
        print(section if rows else f"{section}\n  none")
        for name, value in rows.items():
            if isinstance(value, dict):
                value = "{description}, {free_mib:,} of {total_mib:,} MiB free".format(**value)
            elif name in MEANINGS:
                value = f"{value:<8}{MEANINGS[name]}"
            print(f"  {name:17} {', '.join(value) if isinstance(value, list) else value}")
    if advice:
        print(f"note: {advice}")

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
    "ram_gbps": "GB/s from RAM: the limit for experts that the GPU lacks",
    "fused_gbps": "GB/s of experts that our kernels compute",
    "stock_gbps": "GB/s of them that llama.cpp's compute",
    "batch_gbps": "GB/s of them for each further token of a prompt",
    "link_gbps": "GB/s to the GPU, which sets a prompt's speed",
    "pageable_gbps": "GB/s to it from memory that is not pinned",
    "vram_gbps": "GB/s from VRAM: the limit for all else",
    "tflops": "TFLOPS of the GPU, for long prompts",
    "kernel_us": "microseconds for its smallest piece of work",
    "round_trip_us": "microseconds to ask it and have an answer",
    "copy_us": "microseconds to fetch a layer's input from it",
    "launch_us": "microseconds to give it a layer's work",
    "hand_over_us": "microseconds from GPU to CPU and back, each layer",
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

"""gpu-check's steps, each in a process that leaves only our user's share of the card free."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import dataclasses
import io
import json
import os
import sys
from itertools import islice
from typing import Any

import compare_with_cpu
from llamahybrid._llama_cpp import _logger
from support.probe import Probe, function

from llamahybrid import _cli
from llamahybrid._native import devices, rates, set_verbose
from llamahybrid._planning.hardware import usable_cores
from llamahybrid._tools.bench.runs import Bench, Row, sample_tokens

USERS_MACHINE = "rtx5060ti-pcie3"
N_TOKENS, LONG_PROMPT = 16, 8192
# What ggml-cuda logs under GGML_CUDA_GRAPH_DEBUG.
GRAPH_EVENTS = {"captured": "warmup complete", "replayed": "CUDA Graph id", "lost": "warmup reset"}
FUSED_RUN = "MUL_MAT_ID MUL_MAT_ID SWIGLU"


def hold_vram(mib: int) -> None:
    """Takes the rest until the process ends."""
    if not (gpus := devices.local_gpus()):
        sys.exit("this build finds no GPU; `llamahybrid doctor` says why")
    pointer = ctypes.c_void_p
    memory = function("ggml_backend_dev_buffer_type", pointer, pointer)(gpus[0].handle)
    allocate = function("ggml_backend_buft_alloc_buffer", pointer, pointer, ctypes.c_size_t)
    excess = 0 if devices.emulation() else gpus[0].free_bytes - (mib << 20)
    for start in range(0, excess, piece := 1 << 30):  # Vulkan limits a buffer's size
        if not allocate(memory, min(piece, excess - start)):
            sys.exit(f"cannot hold {gpus[0].name} to {mib} MiB")


def exact(_: argparse.Namespace) -> dict[str, Any]:
    return compare_with_cpu.check_exactly()


def check(args: argparse.Namespace) -> dict[str, Any]:
    return compare_with_cpu.check(args.model, args.expert_mib)


def latencies(_: argparse.Namespace) -> dict[str, Any]:
    def probe() -> dict[str, float]:
        cpu = max(rates.measure_cpu(usable_cores()), key=lambda each: each.read_gbps)
        gpu = rates.measure_gpu(devices.local_gpus()[0], usable_cores())
        return dataclasses.asdict(gpu) | dataclasses.asdict(cpu)

    columns = {f"this GPU, {devices.kind_of_figures()}": probe()}
    for machine in (USERS_MACHINE, f"{USERS_MACHINE}-cautious"):
        os.environ[devices.EMULATE] = machine
        columns[f"{machine}, modelled"] = probe()
    return columns


def decode(args: argparse.Namespace) -> dict[str, Any]:
    bench = Bench({"model_path": args.model, "verbose": False}, args.expert_mib)
    settings = bench.candidates("hybrid")[0] | {"moe_cache_upload_mib": 0}
    row = Row("hybrid", settings, [bench.run(settings, 64, 64) for _ in range(3)])
    return {"gpu_ms": 1000 * (row.per_token("token_seconds") - row.per_token("cpu_seconds"))}


def graphs(args: argparse.Namespace) -> dict[str, Any]:
    with Probe(args.model, moe_cache_mib=args.expert_mib, watch="nothing") as llm:
        llm.decode([1])
        n_layers = sum(name.startswith("ffn_moe_misses") for name, _ in llm.nodes)
        n_fusable = " ".join(op for _, op in llm.nodes).count(FUSED_RUN)
    with (
        Probe(args.model, moe_cache_mib=args.expert_mib) as llm,
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        _logger.set_verbose(True)
        set_verbose(True)
        for token in sample_tokens(llm, N_TOKENS):
            llm.decode([token])
    counts = {event: log.getvalue().count(line) for event, line in GRAPH_EVENTS.items()}
    in_use = counts["captured"] >= 2 * n_layers and counts["replayed"] > 0 and not counts["lost"]
    return {"layers": n_layers, "fusable_layers": n_fusable, **counts, "graphs_in_use": in_use}


def bench(args: argparse.Namespace) -> dict[str, Any]:
    flags = ["-m", args.model, "--expert-mib", str(args.expert_mib), "--json", *args.flags.split()]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        _cli.main(["bench", *flags])
    return dict(json.loads(printed.getvalue()))


def prefill(args: argparse.Namespace) -> dict[str, Any]:
    """A long prompt, in tokens a second and within one amount of VRAM."""
    bench = Bench({"model_path": args.model, "verbose": False}, args.expert_mib)
    split, hybrid = bench.candidates("layer-split")[0], bench.candidates("hybrid")[2]
    n_prompt = min(LONG_PROMPT, bench.facts.number("context_length") - 1)
    ways = {
        "layer_split": next(bench.prompt_candidates("layer-split", split, n_prompt), None),
        **{
            "in_passes" if each["n_batch"] > each["n_ubatch"] else "ordinary_order": each
            for each in islice(bench.prompt_candidates("hybrid", hybrid, n_prompt), 2)
        },
    }
    speeds = {name: bench.prompt_tps(each, n_prompt) for name, each in ways.items() if each}
    return {"prompt_tokens": n_prompt} | {f"{name}_tps": round(tps) for name, tps in speeds.items()}


def main() -> None:
    known = (exact, check, latencies, decode, graphs, prefill, bench)
    steps = {step.__name__: step for step in known}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("model")
    parser.add_argument("expert_mib", type=int)
    parser.add_argument("vram_mib", type=int)
    parser.add_argument("--flags", default="")
    args = parser.parse_args()
    hold_vram(args.vram_mib)
    print(json.dumps(steps[args.step](args)))


if __name__ == "__main__":
    main()

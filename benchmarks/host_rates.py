"""Measured: the rates by which the emulated device prices the host's work, against this machine's clock.

It prints each quant type's row for csrc/cpu/kernel_rates.hpp, and how far that is from the committed row once
that is scaled to this core. Then it checks the other rates of csrc/emulator/host_costs. Arguments name quant types.
"""

import os
import sys
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import shared

from devtools import qwen_shape, synthetic
from llamahybrid import Llama
from llamahybrid._formats.tensor_data import Type
from llamahybrid._native import as_pointer, devices, lib
from llamahybrid._native.rates import measure_cpu, reference_gbps

TYPES = shared.TYPES | {
    name: getattr(Type, name) for name in ("F32", "F16", "BF16", "Q4_1", "Q5_0")
}
ROUNDS = {1: 5, 4: 2, 32: 1}  # by tokens
N_PASSES = 3  # a neighbour slows a shared core for many seconds at a time


def measure(kind: int) -> list[float]:
    """GB/s of our op at each number of tokens, and then of llama.cpp's."""
    runs = [measure_cpu(1, n_tokens=n, n_rounds=ROUNDS[n], types=(kind, kind)) for n in ROUNDS]
    ours = [max(each.fused_gbps for each in rounds) for rounds in runs]
    return ours + [max(each.stock_gbps for each in rounds) for rounds in runs]


def committed(kind: int) -> list[float]:
    return [reference_gbps(kind, n, fused=ours) for ours in (True, False) for n in ROUNDS]


def compare_kernels(names: list[str]) -> float:
    """Returns how many times as fast as the reference core this one is."""
    passes = [[measure(TYPES[name]) for name in names] for _ in range(N_PASSES)]
    best = np.max(passes, axis=0)
    ratios = best / [committed(TYPES[name]) for name in names]
    core_speed = float(np.median(ratios))
    ratios /= core_speed
    for name, rates, row in zip(names, best, ratios, strict=True):
        ours, theirs = (", ".join(f"{gbps:#.3g}" for gbps in half) for half in np.split(rates, 2))
        print(
            f"    {{ GGML_TYPE_{name}, {{ {ours} }}, {{ {theirs} }} }},",
            f"// {min(row):.2f} to {max(row):.2f} times the committed rates",
        )
    print(
        f"This core is {core_speed:.2f} times as fast as the reference core. "
        f"Scaled so, {np.mean(abs(ratios - 1) < 0.1):.0%} of the rates hold within a tenth."
    )
    return core_speed


def step_seconds(path: Path | str, *, sample: bool, compute: bool, reuse_graph: bool) -> float:
    """Of one token. Without `compute`, the graph's own time is left out."""
    os.environ["LLAMA_GRAPH_REUSE_DISABLE"] = str(int(not reuse_graph))
    with Llama(str(path), n_gpu_layers=0, n_threads=1, n_ctx=512, draft=None, verbose=False) as llm:
        context, times = as_pointer("struct llama_context", llm.ctx), []
        for number in range(100):
            llm.eval([llm.sample() if sample and number else number])
            times.append(devices.now() - (0 if compute else lib.lh_cpu_seconds(context)))
        return median(end - start for start, end in pairwise(times))


def compare_the_rest(core_gbps: float, folder: Path) -> None:
    """The same steps by the real clock, and on an emulated machine that has this core."""
    deep, wide = folder / "deep.gguf", folder / "wide.gguf"
    synthetic.write_model(deep, synthetic.Shape("qwen35moe", n_layer=qwen_shape.FULL_LAYERS))
    synthetic.write_model(wide, synthetic.Shape("qwen35moe", n_vocab=qwen_shape.FULL_VOCABULARY))
    token = partial(step_seconds, sample=False, compute=True, reuse_graph=True)
    cases = {
        "around a batch": partial(token, deep, compute=False),
        "the same, with sampling": partial(token, wide, compute=False, sample=True),
        "a token of a tiny model": partial(token, deep),
        "the same, with a new graph": partial(token, deep, reuse_graph=False),
        "a token of Granite": partial(token, shared.granite()),
    }
    real = {name: min(case() for _ in range(N_PASSES)) for name, case in cases.items()}
    keys = f"cpu_threads=1,core_gbps={core_gbps},ram_gbps=1000,wake_us=0"
    os.environ[devices.EMULATE] = f"rtx5060ti-pcie3,{keys}"
    for name, case in cases.items():
        ratio = case() / real[name]
        print(f"{name:28}{1e6 * real[name]:8.0f} µs measured, {ratio:.2f} times that modelled")


shared.avoid_avx512("avx2")  # as the emulated machines do
speed = compare_kernels(sys.argv[1:] or list(TYPES))
with tempfile.TemporaryDirectory() as temporary:
    compare_the_rest(speed * reference_gbps(Type.Q4_K, 1, fused=False), Path(temporary))

"""Measured: the rates by which the emulated device prices the host's work, against this machine's clock.

It prints each quant type's row for csrc/cpu/kernel_rates.hpp, and then how far the committed rates are
from what it measured, once they are scaled to this core. Arguments name quant types, or `host` for the other rates.
"""

import os
import sys
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median

import shared

from devtools import qwen_shape, synthetic
from llamahybrid import Llama
from llamahybrid._formats.tensor_data import Type
from llamahybrid._native import LIBRARY_FOLDER, as_pointer, devices, kernels, lib
from llamahybrid._native.rates import measure_cpu, reference_gbps

TYPES = shared.TYPES | {
    name: getattr(Type, name) for name in ("F32", "F16", "BF16", "Q4_1", "Q5_0", "IQ2_XS", "IQ1_M")
}
ROUNDS = {1: 7, 4: 3, 32: 2}  # by tokens


def use_avx2() -> None:
    """As the emulated machines do, whatever this processor has."""
    os.environ[kernels.VARIABLE] = "avx2"
    lib.lh_unload_backend(b"CPU")
    assert lib.lh_load_gpu_backend(os.fsencode(next(LIBRARY_FOLDER.glob("*ggml-cpu-haswell.*"))))


def measure(kind: int, n_tokens: int) -> tuple[float, float]:
    """GB/s of our op and of llama.cpp's, in the round that was least disturbed."""
    rounds = measure_cpu(1, n_tokens=n_tokens, n_rounds=ROUNDS[n_tokens], types=(kind, kind))
    return max(each.fused_gbps for each in rounds), max(each.stock_gbps for each in rounds)


def compare_kernels(names: list[str], core_speed: float) -> None:
    ratios = []
    for name in names:
        fused, stock = zip(*(measure(TYPES[name], n) for n in ROUNDS), strict=True)
        committed = [
            reference_gbps(TYPES[name], n, fused=ours) for ours in (True, False) for n in ROUNDS
        ]
        row = [core_speed * a / b for a, b in zip(committed, (*fused, *stock), strict=True)]
        ours, theirs = (", ".join(f"{gbps:#.3g}" for gbps in each) for each in (fused, stock))
        print(
            f"    {{ GGML_TYPE_{name}, {{ {ours} }}, {{ {theirs} }} }},",
            f"// committed: {min(row):.2f} to {max(row):.2f} times these",
            flush=True,
        )
        ratios += row
    close = sum(abs(ratio - 1) < 0.1 for ratio in ratios) / len(ratios)
    print(
        f"committed / measured: {geometric_mean(ratios):.2f} on average, {close:.0%} within a tenth"
    )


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
    real = {name: min(case() for _ in range(3)) for name, case in cases.items()}
    keys = f"cpu_threads=1,core_gbps={core_gbps},ram_gbps=1000,wake_us=0"
    os.environ[devices.EMULATE] = f"rtx5060ti-pcie3,{keys}"
    for name, case in cases.items():
        ratio = case() / real[name]
        print(f"{name:28}{1e6 * real[name]:8.0f} µs measured, {ratio:.2f} times that modelled")


use_avx2()
asked = sys.argv[1:] or [*TYPES, "host"]
this_core = median(measure(Type.Q4_K, 1)[1] for _ in range(3))
speed = this_core / reference_gbps(Type.Q4_K, 1, fused=False)
print(f"This core is {speed:.2f} times as fast as the reference core.")
if types := [name for name in asked if name != "host"]:
    compare_kernels(types, speed)
if "host" in asked:
    with tempfile.TemporaryDirectory() as temporary:
        compare_the_rest(this_core, Path(temporary))

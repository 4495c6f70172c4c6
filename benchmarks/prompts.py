"""Modelled: prompts of the Qwen3.6 shape, against the layer split at its best batch in the same VRAM.

Each argument is NEW[+PREFIX][@MACHINE]: 2048, 128+512, 2048@rtx5060ti-pcie3,link_gbps=3. `granite` may come first.
"""

import sys
import tempfile
from itertools import islice
from pathlib import Path

import shared

from devtools import qwen_shape
from llamahybrid._tools.bench.runs import Bench, Settings

COMMON = {"flash_attn": True, "verbose": False}

cases = sys.argv[1:] or ["16", "128", "2048", "8192", "128+512", "512+512"]
if is_granite := cases[0] == "granite":
    del cases[0]
path, expert_mib, scale, usual = (
    (shared.granite(), 384, 1, "rtx4060-laptop")
    if is_granite
    else (shared.qwen(), shared.QWEN_EXPERT_MIB, shared.QWEN_SCALE, "rtx5060ti-pcie3")
)


def choices(whole: Bench, placement: str, n_new: int) -> list[Settings]:
    """They are fitted for the whole model, as a batch's buffers do not shrink with the layers."""
    settings = whole.candidates(placement)[2 if placement == "hybrid" else 0]
    fitting = whole.prompt_candidates(placement, settings, n_new)
    found = list(islice(fitting, 2 if placement == "hybrid" and n_new > 2048 else 1))
    if placement == "layer-split" and n_new <= 512:
        found.append(settings | {"op_offload": False})
    for each in found:
        each.update(n_cpu_moe=round(each["n_cpu_moe"] * scale), use_mmap=False)
        if placement == "hybrid":
            each["moe_cache_mib"] *= scale
    return found


with tempfile.TemporaryDirectory() as folder:
    whole_path = path if is_granite else str(qwen_shape.write_hollow(Path(folder, "whole.gguf")))
    for case in cases:
        sizes, _, machine = case.partition("@")
        n_new, n_before = (int(size or 0) for size in sizes.partition("+")[::2])
        shared.emulate(machine or usual)
        bench = Bench({"model_path": path, **COMMON}, expert_mib)
        whole = Bench({"model_path": whole_path, **COMMON}, expert_mib / scale)
        best = []
        for placement in ("layer-split", "hybrid"):
            speeds = []
            for each in choices(whole, placement, n_new):
                speeds.append(bench.prompt_tps(each, n_new, n_before) * scale)
                print(f"    {placement}: {speeds[-1]:.0f} tokens/s, {each}", flush=True)
            best.append(max(speeds))
        print(f"{case}: {best[1] / best[0]:.2f}x", flush=True)

"""Modelled: prompts of the Qwen3.6 shape, against the layer split at its best batch in the same VRAM.

Each argument is NEW[+PREFIX][@MACHINE]: 2048, 128+512, 2048@rtx5060ti-pcie3,link_gbps=3. `granite` may come first.
"""

import sys

import shared

from llamahybrid._tools.bench.runs import Bench

cases = sys.argv[1:] or ["16", "128", "2048", "8192", "128+512", "512+512"]
if is_granite := cases[0] == "granite":
    del cases[0]
path, expert_mib, scale, usual = (
    (shared.granite(), 384, 1, "rtx4060-laptop")
    if is_granite
    else (shared.qwen(), shared.QWEN_EXPERT_MIB, shared.QWEN_SCALE, "rtx5060ti-pcie3")
)
for case in cases:
    sizes, _, machine = case.partition("@")
    n_new, n_before = (int(size or 0) for size in sizes.partition("+")[::2])
    shared.emulate(machine or usual)
    bench = Bench({"model_path": path, "flash_attn": True, "verbose": False}, expert_mib)
    speeds = []
    for placement, at in (("layer-split", 0), ("hybrid", 2)):
        settings = bench.candidates(placement)[at]
        choices = [next(bench.prompt_candidates(placement, settings, n_new))]
        choices += [settings | {"op_offload": False}] * (
            placement == "layer-split" and n_new <= 512
        )
        speeds.append(max(bench.prompt_tps(each, n_new, n_before) for each in choices) * scale)
        print(f"    {placement}: {speeds[-1]:.0f} tokens/s, {choices[0]}", flush=True)
    print(f"{case}: {speeds[1] / speeds[0]:.2f}x", flush=True)

"""Modelled: prompts of the Qwen3.6 shape, against the layer split at its best batch in the same VRAM.

Each argument is NEW[+PREFIX][%PINNED][@MACHINE]: 2048, 128+512, 8192%50, 2048@rtx5060ti-pcie3,link_gbps=3.
PINNED is the percentage of the experts that are pinned, on both sides. `granite` may come first.
"""

import sys
import tempfile
from itertools import islice
from pathlib import Path

import shared

from devtools import qwen_shape
from llamahybrid._native import lib
from llamahybrid._planning.defaults import PASS_BATCH
from llamahybrid._tools.bench.runs import Bench, Settings, sample_tokens

COMMON = {"flash_attn": True, "verbose": False}

cases = sys.argv[1:] or ["16", "128", "2048", "8192", "32768", "128+512", "512+512"]
if is_granite := cases[0] == "granite":
    del cases[0]
path, expert_mib, scale, usual = (
    (shared.granite(), 384, 1, "rtx4060-laptop")
    if is_granite
    else (shared.qwen(), shared.QWEN_EXPERT_MIB, shared.QWEN_SCALE, "rtx5060ti-pcie3")
)


def lent_mib(bench: Bench, settings: Settings, n_tokens: int) -> float:
    """What the prompt's first pass borrows from a cache of the whole model's size."""
    n_tokens = min(n_tokens, PASS_BATCH)
    if scale == 1 or settings["n_batch"] == settings["n_ubatch"]:
        return 0
    with bench.load(settings | {"use_mmap": True}, n_tokens + 1) as llm:
        llm.eval(sample_tokens(llm, n_tokens))
        return float(lib.lh_get_pass_facts(llm._engine.runner.pointer).lent_bytes / 2**20)


def choices(whole: Bench, bench: Bench, placement: str, n_new: int) -> list[Settings]:
    """They are fitted for the whole model, as neither a batch's buffers nor a pass's shrink with the layers."""
    settings = whole.candidates(placement)[2 if placement == "hybrid" else 0]
    found = list(islice(whole.prompt_candidates(placement, settings, n_new), 1))
    if placement == "layer-split" and n_new <= 512:
        found.append(settings | {"op_offload": False})
    for each in found:
        each["n_cpu_moe"] = round(each["n_cpu_moe"] * scale)
        if placement == "hybrid":
            lent = lent_mib(bench, each, n_new)
            each["moe_cache_mib"] = lent + (each["moe_cache_mib"] - lent) * scale
    return found


def pinning(bench: Bench, settings: Settings, percent: int) -> Settings:
    if percent in (0, 100):
        return {"use_mmap": not percent}
    in_ram = sum(bench.facts.expert_bytes[: settings["n_cpu_moe"]]) / 2**20
    return {"use_mmap": False, "moe_pinned_mib": in_ram * percent / 100}


with tempfile.TemporaryDirectory() as folder:
    whole_path = path if is_granite else str(qwen_shape.write_hollow(Path(folder, "whole.gguf")))
    for case in cases:
        rest, _, machine = case.partition("@")
        sizes, _, pinned = rest.partition("%")
        n_new, n_before = (int(size or 0) for size in sizes.partition("+")[::2])
        shared.emulate(machine or usual)
        bench = Bench({"model_path": path, **COMMON}, expert_mib)
        whole = Bench({"model_path": whole_path, **COMMON}, expert_mib / scale)
        best = []
        for placement in ("layer-split", "hybrid"):
            speeds = []
            for each in choices(whole, bench, placement, n_new):
                each.update(pinning(bench, each, int(pinned or 100)))
                speeds.append(bench.prompt_tps(each, n_new, n_before) * scale)
                print(f"    {placement}: {speeds[-1]:.0f} tokens/s, {each}", flush=True)
            best.append(max(speeds))
        print(f"{case}: {best[1] / best[0]:.2f}x", flush=True)

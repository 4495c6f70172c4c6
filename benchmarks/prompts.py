"""Modelled: prompts of the Qwen3.6 shape, against the layer split at its best batch in the same VRAM.

Each argument is NEW[+PREFIX][%PINNED][@MACHINE]: 2048, 128+512, 8192%50, 2048@rtx5060ti-pcie3,link_gbps=3.
PINNED is the percentage of the experts that are pinned, on both sides. `granite` may come first.
"""

import sys
from itertools import islice

import shared

from llamahybrid._native import lib
from llamahybrid._planning.defaults import PASS_BATCH
from llamahybrid._tools.bench.runs import Bench, Settings, sample_tokens

COMMON = {"flash_attn": True, "verbose": False}
USUAL_CASES = ["16", "128", "2048", "8192", "32768", "128+512", "512+512"]


class Prompts:
    def __init__(self, *, is_granite: bool = False) -> None:
        self.scale: float
        path, expert_mib, self.scale = (
            (shared.granite(), 384, 1)
            if is_granite
            else (shared.qwen(), shared.QWEN_EXPERT_MIB, shared.QWEN_SCALE)
        )
        self.bench = Bench({"model_path": path, **COMMON}, expert_mib)
        whole_path = path if is_granite else shared.whole_qwen()
        self.whole = Bench({"model_path": whole_path, **COMMON}, expert_mib / self.scale)

    def lent_mib(self, settings: Settings, n_tokens: int) -> float:
        """What the prompt's first pass borrows from a cache of the whole model's size."""
        n_tokens = min(n_tokens, PASS_BATCH)
        if self.scale == 1 or settings["n_batch"] == settings["n_ubatch"]:
            return 0
        with self.bench.load(settings | {"use_mmap": True}, n_tokens + 1) as llm:
            llm.eval(sample_tokens(llm, n_tokens))
            return float(lib.lh_get_pass_facts(llm._engine.runner.pointer).lent_bytes / 2**20)

    def choices(self, placement: str, n_new: int) -> list[Settings]:
        """They are fitted for the whole model, as neither a batch's buffers nor a pass's shrink with the layers."""
        settings = self.whole.candidates(placement)[2 if placement == "hybrid" else 0]
        found = list(islice(self.whole.prompt_candidates(placement, settings, n_new), 1))
        if placement == "layer-split" and n_new <= 512:
            found.append(settings | {"op_offload": False})
        for each in found:
            each["n_cpu_moe"] = round(each["n_cpu_moe"] * self.scale)
            if placement == "hybrid":
                lent = self.lent_mib(each, n_new)
                each["moe_cache_mib"] = lent + (each["moe_cache_mib"] - lent) * self.scale
        return found

    def pinning(self, settings: Settings, percent: int) -> Settings:
        if percent in (0, 100):
            return {"use_mmap": not percent}
        in_ram = sum(self.bench.facts.expert_bytes[: settings["n_cpu_moe"]]) / 2**20
        return {"use_mmap": False, "moe_pinned_mib": in_ram * percent / 100}

    def best_tps(self, placement: str, n_new: int, n_before: int = 0, pinned: int = 100) -> float:
        speeds = []
        for each in self.choices(placement, n_new):
            each.update(self.pinning(each, pinned))
            speeds.append(self.bench.prompt_tps(each, n_new, n_before) * self.scale)
            print(f"    {placement}: {speeds[-1]:.0f} tokens/s, {each}", flush=True)
        return max(speeds)


if __name__ == "__main__":
    cases = sys.argv[1:] or USUAL_CASES
    if is_granite := cases[0] == "granite":
        del cases[0]
    for case in cases:
        rest, _, machine = case.partition("@")
        sizes, _, pinned = rest.partition("%")
        n_new, n_before = (int(size or 0) for size in sizes.partition("+")[::2])
        usual = "rtx4060-laptop" if is_granite else "rtx5060ti-pcie3"
        shared.emulate(machine or usual, is_qwen=not is_granite)
        prompts = Prompts(is_granite=is_granite)
        theirs, ours = (
            prompts.best_tps(placement, n_new, n_before, int(pinned or 100))
            for placement in ("layer-split", "hybrid")
        )
        print(f"{case}: {ours / theirs:.2f}x", flush=True)

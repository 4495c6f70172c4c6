"""Each placement's settings for decoding the Qwen3.6 shape in the same total VRAM.

They are fitted for the whole model, as a batch's buffers do not shrink with the layers.
"""

from __future__ import annotations

import shared

from llamahybrid._planning.plan import load_request, make_plan
from llamahybrid._settings.load import LoadSettings
from llamahybrid._tools.bench.runs import USUAL_BATCH, Bench, Settings

N_CTX = 16384  # which the planner chooses for this model on 8 GB
COMMON = {"flash_attn": True, "use_mmap": False, "verbose": False}
# What `llamahybrid bench` finds best, which saves the search.
BEST: dict[str, Settings] = {
    "cpu-share": {"moe_cache_cpu_share": 1.0},
    "hybrid": {"moe_cache_upload_mib": 16},
}


def bench() -> Bench:
    return Bench({"model_path": shared.qwen(), **COMMON}, shared.QWEN_EXPERT_MIB)


def settings(placement: str, n_ctx: int = N_CTX, more_mib: float = 0) -> Settings:
    """llama.cpp's have its default batch, the smallest that reads prompts at a fair speed."""
    batch = {} if placement == "hybrid" else {"n_ubatch": USUAL_BATCH}
    model = {"model_path": shared.whole_qwen(), **COMMON, **batch}
    whole = Bench(model, shared.QWEN_EXPERT_MIB / shared.QWEN_SCALE)
    fitted = next(whole.prompt_candidates(placement, whole.candidates(placement)[0], n_ctx - 1))
    cache_mib = fitted.get("moe_cache_mib")
    mib = cache_mib and (cache_mib + more_mib) * shared.QWEN_SCALE
    return bench().candidates(placement, mib)[0] | BEST.get(placement, {}) | {"n_ctx": n_ctx}


def drafter_mib() -> float:
    """The VRAM of the MTP block, its context and the recurrent state's snapshots."""
    given = LoadSettings(n_ctx=N_CTX, moe_cache_mib=3000, flash_attn=True)
    requests = (load_request(shared.whole_qwen(), given.but(draft=each)) for each in (None, "mtp"))
    plain, drafting = (make_plan(request).choice.needs.vram for request in requests)
    return (drafting - plain) / 2**20

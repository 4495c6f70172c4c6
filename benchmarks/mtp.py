"""Modelled: the Qwen3.6 shape with its MTP block, the acceptance SET to 0.75 at each position.

An argument, such as `-cautious`, is added to the machine's name.
"""

import contextlib
import random
import sys
from statistics import median

import shared

from llamahybrid import DraftConfig, Llama
from llamahybrid._drafting.source import Source
from llamahybrid._native import kernels
from llamahybrid._tools.bench.runs import STOCK, Bench, Settings, llama_arguments, sample_tokens
from llamahybrid._tools.training.evaluation import timed_reply

ACCEPTANCE, LENGTHS, N_TOKENS, N_ROUNDS = 0.75, (0, 1, 2, 3), 96, 2
shared.emulate("".join(["rtx5060ti-pcie3", *sys.argv[1:]]))


def speeds(settings: Settings, seed: int) -> list[float]:
    """By draft length. The block really runs, and is always right until a token is spoiled."""
    arguments: Settings = llama_arguments(settings) | {
        "n_ctx": 1024,
        "draft": "mtp",
        "use_mmap": True,
        "verbose": False,
    }
    with kernels.stock() if STOCK in settings else contextlib.nullcontext():
        llm = Llama(shared.qwen(), **arguments)
    with llm:
        assert llm._drafters.own
        drafter = llm._drafters.own.proposers[0]
        propose, found = drafter.propose, []

        def spoiled(source: Source, token: int, length: int) -> list[int]:
            luck = (random.Random(f"{seed} {right}") for right in propose(source, token, length))
            return [
                token + at + 1 if each.random() < ACCEPTANCE else each.randrange(llm.n_vocab())
                for at, each in enumerate(luck)
            ]

        drafter.propose = spoiled  # type: ignore[method-assign]
        for length in LENGTHS:
            draft = DraftConfig(n_max=length, adaptive=False, mtp_min_output_tokens=None)
            n_tokens, seconds = timed_reply(
                llm, sample_tokens(llm, 128 * (length + 1))[-128:], N_TOKENS, draft
            )
            found.append(n_tokens / seconds * shared.QWEN_SCALE)
        stats = llm.draft_stats()
        assert abs(stats.accepted_by_position[0] / stats.steps - ACCEPTANCE) < 0.12
        return found


bench = Bench({"model_path": shared.qwen()}, shared.QWEN_EXPERT_MIB)
placements = {
    "layer split": bench.candidates("layer-split")[0],
    "hybrid": bench.candidates("hybrid")[2],
}
rounds = [[speeds(settings, seed) for settings in placements.values()] for seed in range(N_ROUNDS)]
best = []
for name, runs in zip(placements, zip(*rounds, strict=True), strict=True):
    by_length = list(map(median, zip(*runs, strict=True)))
    best.append(max(by_length[1:]))
    print(f"{name}, by draft length from 0:", *(f"{speed:.1f}" for speed in by_length), "tokens/s")
print(f"with MTP, the hybrid is {best[1] / best[0]:.2f}x the layer split")

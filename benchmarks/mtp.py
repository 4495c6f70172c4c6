"""Modelled: the Qwen3.6 shape with its MTP block, the acceptance SET to 0.75 at each position.

Both placements have the same total VRAM, and the hybrid cache without a drafter gets the drafter's too.
An argument names the machine.
"""

import contextlib
import random
import sys
from collections.abc import Iterator
from statistics import fmean

import placements
import shared

from llamahybrid import DraftConfig, Llama
from llamahybrid._drafting.source import Source
from llamahybrid._native import kernels
from llamahybrid._tools.bench.runs import STOCK, Settings, llama_arguments, sample_tokens
from llamahybrid._tools.training.evaluation import timed_reply

ACCEPTANCE, LENGTHS, N_TOKENS, N_ROUNDS = 0.75, (0, 1, 2, 3), 96, 2


@contextlib.contextmanager
def loaded(settings: Settings, seed: int) -> Iterator[Llama]:
    """The block really runs, and is always right until a token is spoiled."""
    arguments: Settings = placements.COMMON | llama_arguments(settings) | {"draft": "mtp"}
    with kernels.stock() if STOCK in settings else contextlib.nullcontext():
        llm = Llama(shared.qwen(), **arguments)
    with llm:
        assert llm._drafters.own
        drafter = llm._drafters.own.proposers[0]
        propose = drafter.propose

        def spoiled(source: Source, token: int, length: int) -> list[int]:
            luck = (random.Random(f"{seed} {right}") for right in propose(source, token, length))
            return [
                token + at + 1 if each.random() < ACCEPTANCE else each.randrange(llm.n_vocab())
                for at, each in enumerate(luck)
            ]

        drafter.propose = spoiled  # type: ignore[method-assign]
        yield llm


def speeds(settings: Settings, lengths: tuple[int, ...], seed: int) -> list[float]:
    found = []
    with loaded(settings, seed) as llm:
        for length in lengths:
            draft = DraftConfig(n_max=length, adaptive=False, mtp_min_output_tokens=None)
            prompt = sample_tokens(llm, 128 * (length + 1))[-128:]
            n_tokens, seconds = timed_reply(llm, prompt, N_TOKENS, draft)
            found.append(n_tokens / seconds * shared.QWEN_SCALE)
        stats = llm.draft_stats()
    assert not stats.steps or abs(stats.accepted_by_position[0] / stats.steps - ACCEPTANCE) < 0.12
    return found


def best_speed(name: str) -> float:
    rounds = [speeds(placements.settings(name), LENGTHS, seed) for seed in range(N_ROUNDS)]
    by_length = list(map(fmean, zip(*rounds, strict=True)))
    print(f"{name}, by draft length from 0:", *(f"{each:.1f}" for each in by_length), flush=True)
    return max(by_length[1:])


if __name__ == "__main__":
    shared.emulate(sys.argv[1] if sys.argv[1:] else "rtx5060ti-pcie3")
    theirs, ours = best_speed("layer-split"), best_speed("hybrid")
    [plain] = speeds(placements.settings("hybrid", more_mib=placements.drafter_mib()), (0,), 0)
    print(f"with MTP, the hybrid cache is {ours / theirs:.2f}x the layer split")
    print(f"and {ours / plain:.2f}x its own {plain:.1f} tokens/s without a drafter")

"""How often a drafter is right, and what that does to the speed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llamahybrid._drafting.speculation import DraftStats
from llamahybrid._llama import Llama
from llamahybrid._native import devices
from llamahybrid._settings.draft_config import DraftConfig


def timed_reply(llm: Llama, prompt: Sequence[int], n_tokens: int, draft: Any) -> tuple[int, float]:
    """The tokens of a greedy reply after its first, and their seconds."""
    llm.reset()
    times: list[float] = []

    def note_time(*_: object) -> bool:
        times.append(devices.now())
        return False

    llm.create_completion(
        list(prompt), max_tokens=n_tokens, temperature=0, draft=draft, stopping_criteria=note_time
    )
    return (len(times) - 1, times[-1] - times[0]) if times else (0, 0.0)


def compare_speeds(
    llm: Llama, prompts: Sequence[Sequence[int]], n_tokens: int, draft: Any = "auto"
) -> tuple[float, float]:
    """Tokens a second without the drafter and with it. The two take turns to go first."""
    totals = np.zeros((2, 2))
    for number, prompt in enumerate(prompts):
        for drafted in (number % 2, 1 - number % 2):
            totals[drafted] += timed_reply(llm, prompt, n_tokens, draft if drafted else None)
    plain, with_drafter = totals[:, 0] / np.maximum(totals[:, 1], 1e-9)
    return float(plain), float(with_drafter)


def acceptance(
    llm: Llama, prompts: Sequence[Sequence[int]], n_tokens: int, **settings: Any
) -> DraftStats:
    """Of drafts of the full length."""
    llm._drafters.speculator.counter.clear()
    for prompt in prompts:
        timed_reply(
            llm,
            prompt,
            n_tokens,
            DraftConfig(adaptive=False, mtp_min_output_tokens=None, **settings),
        )
    return llm.draft_stats()


def evaluate(
    llm: Llama,
    prompts: Sequence[Sequence[int]],
    n_tokens: int,
    announce: Callable[[str], object],
    *,
    timed: bool,
) -> dict[str, Any]:
    announce("measuring acceptance")
    stats = acceptance(llm, prompts, n_tokens)
    by_position = zip(stats.accepted_by_position, stats.drafted_by_position, strict=True)
    report = {
        "drafter": llm.plan.drafter,
        **dataclasses.asdict(stats),
        "acceptance_by_position": [accepted / drafted for accepted, drafted in by_position],
        "tokens_per_verification": 1 + stats.accepted / max(1, stats.steps),
    }
    if timed:
        announce("measuring speed")
        plain, drafted = compare_speeds(llm, prompts, n_tokens)
        report |= {
            "kind": devices.kind_of_figures(),
            "plain_tps": plain,
            "drafted_tps": drafted,
            "speed_ratio": drafted / max(plain, 1e-9),
        }
    return report

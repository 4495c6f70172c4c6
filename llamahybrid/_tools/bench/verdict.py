"""Does the plan help here? It generates, drafter and all, beside llama.cpp at its best."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from llamahybrid._native import devices
from llamahybrid._planning.costs import ALL_GPU, CPU, MIB
from llamahybrid._planning.plan import Planned, load_request, make_plan
from llamahybrid._settings.load import LoadSettings
from llamahybrid._tools.bench import runs
from llamahybrid._tools.bench.runs import STOCK, WARM_UP_TOKENS, Bench, Row, Settings

LEAST_DIFFERENCE = 0.05


class PlanComparison:
    def __init__(self, model: Settings, drafter: str) -> None:
        """`model` holds the user's arguments of `Llama`."""

        def planned(draft: str | None) -> Planned:
            given = LoadSettings.among(model).but(draft=draft, moe_cache_profile=False)
            return make_plan(load_request(model["model_path"], given))

        self._plan, self._undrafted = planned(drafter), planned(None)
        self._draft = drafter if self._plan.drafter else None

    @property
    def expert_mib(self) -> int:
        """The VRAM that llama.cpp has for experts, at the plan's context."""
        return _room_mib(self._undrafted)

    @property
    def placements(self) -> Sequence[str]:
        """Those that llama.cpp's best is sought among."""
        if self._undrafted.plan.placement == CPU:
            return runs.WITHOUT_GPU
        return runs.OF_LLAMA_CPP if self.expert_mib else ()

    def _configurations(self, bench: Bench, rows: Sequence[Row]) -> dict[str, Settings]:
        ours = self._plan.settings
        name, theirs = self._undrafted.plan.placement, self._undrafted.settings.arguments()
        drafting = theirs
        if baselines := [row for row in rows if row.placement in runs.OF_LLAMA_CPP]:
            best = max(baselines, key=lambda row: row.decode_tps)
            name, theirs = best.placement, best.settings
            smaller = bench.candidates(name, _room_mib(self._plan))[0]
            drafting = theirs | {k: v for k, v in smaller.items() if k in runs.SIZES}
        stock = {STOCK: True, "flash_attn": ours.flash_attn, "moe_ram_mib": 0, "n_ctx": ours.n_ctx}
        stock["use_mmap"] = self._plan.choice.layout.pinned < 1
        configurations = {f"llama.cpp, {name}": theirs | stock}
        if self._draft and (not baselines or _room_mib(self._plan)):
            configurations[f"llama.cpp, {name}, drafter"] = (
                drafting | stock | {"draft": self._draft}
            )
        mine = f"llamahybrid, {self._plan.plan.placement}" + ", drafter" * bool(self._draft)
        return configurations | {mine: ours.arguments() | {"draft": self._draft}}

    def run(
        self,
        bench: Bench,
        rows: Sequence[Row],
        *,
        n_prompt: int,
        n_reply: int,
        n_rounds: int,
        announce: Callable[[str], object],
    ) -> dict[str, Any]:
        configurations = self._configurations(bench, rows)
        speeds: dict[str, list[float]] = {name: [] for name in configurations}
        for number, name in itertools.product(range(n_rounds), configurations):
            announce(f"generating, round {number + 1} of {n_rounds}: {name}")
            speeds[name].append(_generating_tps(bench, configurations[name], n_prompt, n_reply))
        *theirs, ours = speeds.values()
        best = max(theirs, key=statistics.median)
        ratios = [mine / other for mine, other in zip(ours, best, strict=True)]
        return {
            "generating_tps": {name: statistics.median(each) for name, each in speeds.items()},
            "speedup": statistics.median(ratios),
            "verdict": sentence(ratios, fits=self._plan.plan.placement == ALL_GPU),
        }


def _room_mib(planned: Planned) -> int:
    return planned.planner.room // MIB if planned.choice.is_from_options else 0


def _generating_tps(bench: Bench, settings: Settings, n_prompt: int, n_reply: int) -> float:
    with bench.load(settings, n_prompt + WARM_UP_TOKENS + n_reply + 1) as llm:
        tokens = llm.generate(runs.sample_tokens(llm, n_prompt, bench.text), temp=0)
        list(itertools.islice(tokens, WARM_UP_TOKENS))
        start = devices.now()
        return len(list(itertools.islice(tokens, n_reply))) / (devices.now() - start)


def sentence(ratios: Sequence[float], *, fits: bool) -> str:
    """`ratios` are by round. One that falls on the other side of 1 leaves the winner open."""
    ratio, kind = statistics.median(ratios), devices.kind_of_figures()
    if abs(ratio - 1) < LEAST_DIFFERENCE or min(ratios) < 1 < max(ratios):
        cause = ", as the model fits the GPU" if fits else ""
        return f"llamahybrid generates about as fast as llama.cpp's best here{cause} ({kind})."
    side = "Yes" if ratio > 1 else "No"
    return (
        f"{side}: llamahybrid generates at {ratio:.2f} times llama.cpp's best speed here ({kind})."
    )

"""Measures the plan and its closest alternatives, and has the planner remember the fastest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llamahybrid._planning.costs import HYBRID, Layout
from llamahybrid._planning.planner import Planner
from llamahybrid._tools.bench.runs import TUNING_PROMPT, TUNING_REPLY, Bench, Row, Settings

N_ROUNDS = 3
HOPELESS = 1.4  # times the best one's time, by prediction or in the first round
MARGIN = 1.02  # an alternative must win by this much


def _candidates(planner: Planner) -> list[tuple[Layout, Settings]]:
    best, *others = planner.options()
    settings = planner.fitted(best, "").settings
    layouts = [
        best,
        *(other for other in others if planner.seconds(other) < HOPELESS * planner.seconds(best)),
    ]
    layouts += [
        near
        for near in planner.layouts(best.kind, planner.room)
        if abs(near.n_host_layers - best.n_host_layers) == 4
    ]
    changes: list[Settings] = []
    if best.kind == HYBRID:
        changes += [{"moe_cache_upload_mib": settings.upload_mib * factor} for factor in (0.25, 2)]
    if (n_threads := settings.n_threads or 0) > 2:  # the driver and other programs need a core too
        changes.append({"n_threads": n_threads - 1})
    return [(layout, {}) for layout in layouts] + [
        (best, change) for change in changes if not any(map(planner.given.has, change))
    ]


def tune(planner: Planner, announce: Callable[[str], object]) -> list[dict[str, Any]]:
    candidates = _candidates(planner)
    bench = Bench({"model_path": planner.request.path}, 0)
    rows = [
        Row(
            layout.kind,
            planner.with_host_memory(planner.fitted(layout, "", **changes))
            .settings.but(moe_cache_profile=False)
            .arguments(),
        )
        for layout, changes in candidates
    ]
    announce("warming up")
    bench.run(rows[0].settings, TUNING_PROMPT, 1)
    for number in range(N_ROUNDS):
        fastest = max(row.decode_tps for row in rows) if number else 0
        for row in rows:
            if not number or row.decode_tps * HOPELESS > fastest:
                announce(f"round {number + 1} of {N_ROUNDS}: {row.placement}")
                row.runs.append(bench.run(row.settings, TUNING_PROMPT, TUNING_REPLY))
    speeds = [rows[0].decode_tps * MARGIN, *(row.decode_tps for row in rows[1:])]
    planner.remember(*candidates[speeds.index(max(speeds))])
    return [
        {
            "placement": layout.kind,
            "settings": {"n_cpu_moe": layout.n_host_layers} | changes,
            "decode_tps": row.decode_tps,
        }
        for (layout, changes), row in zip(candidates, rows, strict=True)
    ]

"""Modelled: the planner's choice against a sweep, and its predictions against the modelled speeds.

Takes `granite` or `qwen`. The sweep has the same room for experts as the plan.
"""

import sys

import shared

from llamahybrid import Llama
from llamahybrid._native import devices
from llamahybrid._planning import costs
from llamahybrid._planning.machine import Machine
from llamahybrid._planning.plan import load_request
from llamahybrid._planning.planner import Planner
from llamahybrid._settings.load import LoadSettings
from llamahybrid._tools.bench.runs import Bench, Row, sample_tokens

MACHINES = {  # MiB of VRAM, GB/s of link
    "qwen": [(2048, 3), (4096, 50), (6144, 12), (24576, 25)],
    "granite": [(700, 3), (900, 50), (2048, 3), (24576, 50)],
}


def sweep(planner: Planner) -> list[Row]:
    """The plan comes first."""
    chosen = planner.choose()
    found = [(chosen.layout.kind, settings := chosen.settings.arguments())]
    for kind in (costs.SPLIT, costs.UPLOAD_CACHE, costs.HYBRID):
        layouts = list(planner.layouts(kind, planner.room))
        spread = layouts[:: -max(1, len(layouts) // 3)] if kind == costs.HYBRID else layouts[-1:]
        found += [(kind, planner.fitted(layout, "").settings.arguments()) for layout in spread]
    if chosen.layout.kind == costs.HYBRID:
        found.append((costs.HYBRID, settings | {"moe_cache_upload_mib": 4}))
        shared_mode = {
            "moe_cache_hybrid": False,
            "moe_cache_upload_mib": None,
            "moe_cache_cpu_share": 0.75,
        }
        found.append((costs.CPU_SHARE, settings | shared_mode))
    distinct = {
        repr(settings): Row(kind, settings | {"moe_cache_profile": False})
        for kind, settings in found
    }
    return list(distinct.values())[: 1 if chosen.layout.kind == costs.ALL_GPU else None]


def spare_mib(path: str) -> int:
    """After a prompt and a reply with no flags at all."""
    with Llama(path, verbose=False, moe_cache_profile=False) as llm:
        llm(sample_tokens(llm, 64), max_tokens=20, temperature=0)
        return devices.local_gpus()[0].free_bytes >> 20


name = sys.argv[1]
machine, path = (
    ("rtx5060ti-pcie3", shared.qwen()) if name == "qwen" else ("rtx4060-laptop", shared.granite())
)
bench = Bench({"model_path": path, "verbose": False}, 0)
for vram_mib, link_gbps in MACHINES[name]:
    shared.emulate(f"{machine},vram_mib={vram_mib},link_gbps={link_gbps}", is_qwen=name == "qwen")
    planner = Planner(load_request(path, LoadSettings(draft=None)), Machine.here())
    rows = sweep(planner)
    for row in rows:
        row.runs.append(bench.run(row.settings, 96, 48))
    ours, predicted = rows[0].decode_tps, 1 / planner.seconds(planner.choose().layout)
    print(
        f"{vram_mib:5} MiB, {link_gbps:2} GB/s: {rows[0].placement}, "
        f"{ours / max(row.decode_tps for row in rows):.0%} "
        f"of the best, predicted {predicted / ours - 1:+.0%}, {spare_mib(path)} MiB spare"
    )
    for row in rows:
        mib = row.settings.get("moe_cache_mib") or 0
        layout = costs.Layout(
            row.placement,
            row.settings.get("n_cpu_moe", 0),
            mib << 20,
            0,
            not row.settings.get("use_mmap", True),
        )
        print(
            f"    {row.placement:13}n_cpu_moe {layout.n_host_layers:2}, {mib:4} MiB, "
            f"{row.median('hit_rate'):.0%} hits: "
            f"{row.decode_tps:.0f} t/s, predicted {1 / planner.seconds(layout):.0f}",
            flush=True,
        )

"""Modelled: the hybrid against the better of llama.cpp's cache modes, over links and cache sizes.

Takes `granite` or `qwen`. Copies run at the full rate of the link, as from pinned memory.
"""

import sys

import shared

from llamahybrid._tools.bench.runs import Bench, Row

is_qwen = sys.argv[1:] == ["qwen"]
machine, path = (
    ("rtx5060ti-pcie3", shared.qwen()) if is_qwen else ("rtx4060-laptop", shared.granite())
)
for link_gbps in (3, 12, 50):
    shared.emulate(f"{machine},link_gbps={link_gbps},pageable_gbps={link_gbps}", is_qwen=is_qwen)
    for share in (0.05, 0.17, 0.5):
        bench = Bench({"model_path": path, "flash_attn": True, "verbose": False}, 0)
        bench.expert_mib = share * sum(bench.facts.expert_bytes) / 2**20
        rows = [
            Row(name, bench.best_for_decoding(name))
            for name in ("upload-cache", "cpu-share", "hybrid")
        ]
        for row in rows:
            row.runs.append(bench.run(row.settings, 64, 64))
        *theirs, ours = (row.decode_tps for row in rows)
        print(f"{link_gbps:2} GB/s, {share:3.0%} cached: {ours / max(theirs):.2f}x", flush=True)

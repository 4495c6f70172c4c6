"""Modelled: the four placements on a machine, and two on its cautious variant. Takes `granite` or `qwen`.

Each has the setting that `llamahybrid bench` finds best, which saves the search.
"""

import sys

import shared

from llamahybrid._tools.bench.runs import PLACEMENTS, Bench, Row, Settings

path, machine, expert_mib, scale, upload_mib = (
    (shared.qwen(), "rtx5060ti-pcie3", shared.QWEN_EXPERT_MIB, shared.QWEN_SCALE, 16)
    if sys.argv[1:] == ["qwen"]
    else (shared.granite(), "rtx4060-laptop", 384, 1, 1)
)
BEST: dict[str, Settings] = {
    "cpu-share": {"moe_cache_cpu_share": 1.0},
    "hybrid": {"moe_cache_upload_mib": upload_mib},
}
for name in (machine, f"{machine}-cautious"):
    shared.emulate(name)
    bench = Bench({"model_path": path, "flash_attn": True, "verbose": False}, expert_mib)
    rows = [Row(each, bench.candidates(each)[0] | BEST.get(each, {})) for each in PLACEMENTS]
    rows = rows if name == machine else [rows[0], rows[-1]]
    for row in rows:
        row.runs.append(bench.run(row.settings, 128, 128))
    for row in rows:
        token_ms, cpu_ms = (
            1000 * row.per_token(f"{of}_seconds") / scale for of in ("token", "cpu")
        )
        print(
            f"{name:25}{row.placement:13}{row.decode_tps * scale:6.1f} tokens/s, "
            f"{row.decode_tps / rows[0].decode_tps:.2f}x, "
            f"{row.median('hit_rate'):.0%} hits, CPU {cpu_ms:.1f} of {token_ms:.1f} ms",
            flush=True,
        )

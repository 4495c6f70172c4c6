"""Modelled: the four placements of the Qwen3.6 shape in the same total VRAM. Arguments name the machines."""

import sys

import placements
import shared

from llamahybrid._tools.bench.runs import PLACEMENTS, Row

for machine in sys.argv[1:] or ["rtx5060ti-pcie3", "rtx5060ti-pcie3-cautious", "rtx4060-laptop"]:
    shared.emulate(machine)
    rows = [Row(each, placements.settings(each)) for each in PLACEMENTS]
    for row in rows:
        row.runs.append(placements.bench().run(row.settings, 128, 128))
        token_ms, cpu_ms = (
            1000 * row.per_token(f"{of}_seconds") / shared.QWEN_SCALE for of in ("token", "cpu")
        )
        print(
            f"{machine:25}{row.placement:13}{row.decode_tps * shared.QWEN_SCALE:6.1f} tokens/s, "
            f"{row.decode_tps / rows[0].decode_tps:.2f}x, {row.median('hit_rate'):.0%} hits, "
            f"CPU {cpu_ms:.1f} of {token_ms:.1f} ms, {row.median('vram_mib'):.0f} MiB, {row.settings}",
            flush=True,
        )

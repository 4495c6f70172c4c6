"""Modelled: the emulated machines against the published speeds of llama.cpp's own placements."""

import os
from statistics import median
from typing import Any

import shared

from llamahybrid._bench.runs import Bench

COMMON = {"flash_attn": True, "verbose": False}


def show(name: str, modelled: float, published: float) -> None:
    print(f"{name:50} {modelled:6.1f} modelled, {published:6.1f} published ({modelled / published - 1:+.0%})", flush=True)


os.environ["LLAMAHYBRID_EMULATE"] = "rtx4060-laptop"
bench = Bench({"model_path": shared.granite(), **COMMON}, 0)
upload_cache: dict[str, Any] = {"n_cpu_moe": 24, "moe_cache_mib": 256, "moe_cache_hybrid": False}
for settings, published in [({"n_cpu_moe": 0}, 373.5), ({"n_cpu_moe": 24}, 98.1), ({"n_cpu_moe": 16}, 128.8), (upload_cache, 83.9)]:
    name = "upload cache" if settings is upload_cache else f"--n-cpu-moe {settings['n_cpu_moe']}"
    show(f"rtx4060-laptop, {name}", median(bench.run(settings, 64, 96).decode_tps for _ in range(3)), published)

os.environ["LLAMAHYBRID_EMULATE"] = "rtx5060ti-pcie3"
bench = Bench({"model_path": shared.qwen(), **COMMON}, 3200 * shared.QWEN_SCALE)
(layer_split,), (upload_cache,) = map(bench.candidates, ("layer-split", "upload-cache"))
split = bench.run(layer_split, 1024, 128)
show("rtx5060ti-pcie3, layer split", split.decode_tps * shared.QWEN_SCALE, 34.1)
show("rtx5060ti-pcie3, layer split, prompt", split.prompt_tps * shared.QWEN_SCALE, 361)
cached = bench.run(upload_cache, 64, 192)
show(f"rtx5060ti-pcie3, upload cache ({cached.hit_rate:.0%} hits)", cached.decode_tps * shared.QWEN_SCALE, 25.6)

os.environ["LLAMAHYBRID_EMULATE"] = "rtx5060ti-pcie3,link_gbps=50"
for mmap in (True, False):
    fast, slow = (bench.run(s | {"use_mmap": mmap}, 64, 64).decode_tps for s in (upload_cache, layer_split))
    print(f"PCIe 5 x16, {'mapped' if mmap else 'pinned'} experts: the upload cache is {fast / slow:.2f}x the layer split")

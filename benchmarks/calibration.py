"""Modelled: the emulated machines against the published speeds of llama.cpp's own placements.

An argument, such as `-cautious` or `,kernel_us=2`, is added to each machine's name.
"""

import sys

import shared

from llamahybrid._tools.bench.runs import STOCK, Bench, Row, Settings

# Experts are pinned. The desktop's runs had `-lm none`, and the laptop's two cache sizes differ
# by their uploads at the link's full rate.
COMMON = {"flash_attn": True, "use_mmap": False, "verbose": False}
# How prompts gain from a larger batch, on three other cards.
GROWTH = [
    (512, 2048, 1246 / 452),
    (512, 2048, 1328 / 431),
    (1024, 2048, 821 / 581),
    (2048, 4096, 1024 / 821),
]
VARIANT = "".join(sys.argv[1:])


def decode_tps(bench: Bench, settings: Settings) -> float:
    return Row("", settings, [bench.run(settings, 64, 96)]).decode_tps


def show(name: str, modelled: float, published: float) -> None:
    print(
        f"{name:28}{modelled:6.1f} modelled, {published:6.1f} published ({modelled / published - 1:+.0%})",
        flush=True,
    )


print(machine := f"rtx4060-laptop{VARIANT}")
shared.emulate(machine, is_qwen=False)
bench = Bench({"model_path": shared.granite(), **COMMON}, 256)
for n_cpu_moe, published in [(0, 373.5), (24, 98.1), (16, 128.8)]:
    show(
        f"--n-cpu-moe {n_cpu_moe}",
        decode_tps(bench, {"n_cpu_moe": n_cpu_moe, STOCK: True}),
        published,
    )
show("upload cache", decode_tps(bench, *bench.candidates("upload-cache")), 83.9)

print(machine := f"rtx5060ti-pcie3{VARIANT}")
shared.emulate(machine)
bench = Bench({"model_path": shared.qwen(), **COMMON}, shared.QWEN_EXPERT_MIB)
(split,), (uploads,) = map(bench.candidates, ("layer-split", "upload-cache"))
show("layer split", decode_tps(bench, split) * shared.QWEN_SCALE, 34.1)
speeds = {
    size: bench.prompt_tps(split | {"n_batch": size, "n_ubatch": size}, max(size, 1024))
    for size in (512, 1024, 2048, 4096)
}
show("layer split, prompt", speeds[512] * shared.QWEN_SCALE, 361)
for small, large, published in GROWTH:
    show(f"prompts, -ub {large} / {small}, %", 100 * speeds[large] / speeds[small], 100 * published)
show("upload cache", decode_tps(bench, uploads) * shared.QWEN_SCALE, 25.6)

shared.emulate(f"{machine},link_gbps=50")
print(
    f"With PCIe 5 x16 the upload cache is {decode_tps(bench, uploads) / decode_tps(bench, split):.2f}x the layer split"
)

"""Modelled: the Qwen3.6 shape's speeds by the length of the context. Draws docs/contexts.png, and needs matplotlib."""

from collections.abc import Callable, Iterable
from pathlib import Path

import placements
import shared
from prompts import Prompts

from llamahybrid._tools.charts import check_chart, figure_at

CHART = Path(__file__).parents[1] / "docs/contexts.png"
LENGTHS, N_TIMED = (512, 2048, 8192, 32768), 64
LABELS = {
    "hybrid": "llamahybrid",
    "cpu-share": "llama.cpp, cache with a CPU share",
    "layer-split": "llama.cpp, layer split",
}


def decode_tps(placement: str, length: int) -> float:
    """The context ends with the reply, unless it is shorter than the usual one."""
    settings = placements.settings(placement, max(length, placements.N_CTX))
    if placement == "layer-split":  # which fills the context sooner, and decodes the same
        settings |= {"n_batch": 2048, "n_ubatch": 2048}
    run = placements.bench().run(settings, length - 2 * N_TIMED, N_TIMED)
    return run.decode_tps * shared.QWEN_SCALE


check_chart(CHART)
shared.emulate("rtx5060ti-pcie3")
panels: dict[str, tuple[Callable[[str, int], float], Iterable[str]]] = {
    "decoding after so many tokens": (decode_tps, LABELS),
    "a prompt of so many tokens": (Prompts().best_tps, ("hybrid", "layer-split")),
}
with figure_at(CHART, size=(9, 3.6)) as figure:
    figure.suptitle("The Qwen3.6 shape on rtx5060ti-pcie3, modelled")
    for axes, (title, (speed, names)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name in names:
            speeds = [speed(name, length) for length in LENGTHS]
            print(f"{title}, {name}:", *(f"{each:.1f}" for each in speeds), flush=True)
            axes.plot(LENGTHS, speeds, "o-", color=f"C{[*LABELS].index(name)}", label=LABELS[name])
        axes.set(xscale="log", xlabel=title, ylabel="tokens/s", ylim=(0, None))
        axes.set_xticks(LENGTHS, [f"{length:,}" for length in LENGTHS])
        axes.minorticks_off()
    figure.axes[0].legend(loc="lower left")

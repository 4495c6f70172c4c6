"""The benchmark's results, as data, a table and a chart."""

from __future__ import annotations

import math
import statistics
from typing import Any

from rich import box
from rich.table import Table

from llamahybrid._formats.files import StrPath
from llamahybrid._formats.gguf_facts import ModelFacts
from llamahybrid._native.rates import GpuRates
from llamahybrid._tools.bench.runs import USUAL_BATCH, WITHOUT_GPU, Row, llama_arguments
from llamahybrid._tools.charts import figure_at
from llamahybrid._tools.terminal import TextConsole

Report = dict[str, Any]
WIDTH = 80
PHASES = {"decode": "decode", "prompt": "prefill"}  # the key in the report, and the label


def limit_tps(row: Row, facts: ModelFacts, gpu: GpuRates | None, ram_gbps: float) -> float:
    """If a token cost nothing but reading its weights, with GPU, CPU and PCIe working at once."""
    experts = sum(facts.expert_bytes) * facts.used_share
    if not gpu or row.placement in WITHOUT_GPU:
        return 1e9 * ram_gbps / (facts.dense_bytes + experts)
    missed, uploaded = experts * (1 - row.median("hit_rate")), row.median("uploaded_mib") * 2**20
    on_cpu = missed if row.placement == "hybrid" else max(0, missed - uploaded)
    slowest = max((experts - on_cpu) / gpu.vram_gbps, on_cpu / ram_gbps, uploaded / gpu.link_gbps)
    return 1e9 / (facts.dense_bytes / gpu.vram_gbps + slowest)


def pcie_limit_tps(row: Row, facts: ModelFacts, gpu: GpuRates | None, n_prompt: int) -> float:
    """If prefill cost nothing but sending every expert in RAM over PCIe, once for each batch."""
    n_batches = math.ceil(n_prompt / row.prompt_settings.get("n_batch", USUAL_BATCH))
    in_ram = sum(facts.expert_bytes[: row.prompt_settings.get("n_cpu_moe", 0)])
    return n_prompt * gpu.link_gbps * 1e9 / (n_batches * in_ram) if gpu and in_ram else 0


def _spread(speeds: list[float]) -> float:
    """Half the distance from the slowest round to the fastest, as a share of their median."""
    return (max(speeds) - min(speeds)) / 2 / statistics.median(speeds)


def describe(row: Row, limit: float, pcie_limit: float) -> Report:
    decode_tps, cpu_ms = row.decode_tps, 1000 * row.per_token("cpu_seconds")
    return {
        "placement": row.placement,
        "settings": llama_arguments(row.settings)
        | {"op_offload": row.prompt_settings["op_offload"]},
        "prompt_settings": llama_arguments(row.prompt_settings),
        "decode_tps": decode_tps,
        "decode_spread": _spread([run.decode_tps for run in row.runs]),
        "prompt_tps": statistics.median(row.prompt_speeds),
        "prompt_spread": _spread(row.prompt_speeds),
        "prompt_link_tps": pcie_limit,
        "vram_mib": row.median("vram_mib"),
        "hit_rate": row.median("hit_rate"),
        "uploaded_mib_per_token": row.median("uploaded_mib"),
        "token_ms": {"cpu": cpu_ms, "gpu_and_link": 1000 / decode_tps - cpu_ms},
        "limit_tps": limit,
        "share_of_limit": decode_tps / limit,
    }


def _flags(settings: dict[str, Any]) -> str:
    names = ["moe_cache_cpu_share", "moe_cache_upload_mib"]
    names += [] if "moe_cache_mib" in settings else ["n_cpu_moe"]
    flags = [f"--{name.replace('_', '-')} {settings[name]}" for name in names if name in settings]
    return " ".join(flags) or "defaults"


def _prompt_flags(settings: dict[str, Any]) -> str:
    if not settings["op_offload"]:
        return "--no-op-offload"
    batch = f"-b {settings['n_batch']} " if settings["n_batch"] > settings["n_ubatch"] else ""
    return f"{batch}-ub {settings['n_ubatch']}"


def _budget(report: Report) -> str:
    return f", {report['expert_mib']:g} MiB of experts" if report["expert_mib"] else ""


def _table(report: Report) -> Table:
    best = [
        f"{row['placement']}: {_flags(row['settings'])}; prefill {_prompt_flags(row['prompt_settings'])}, "
        f"PCIe limit {row['prompt_link_tps']:.0f} t/s"
        for row in report["rows"]
        if row["placement"] not in WITHOUT_GPU
    ]
    headings = (
        "decode t/s",
        "prefill t/s",
        "hits",
        "CPU\nms",
        "GPU and\nPCIe ms",
        "MiB\nup",
        "of\nlimit",
    )
    result = Table(
        "placement",
        title=f"{report['kind'].capitalize()}: {report['device']}{_budget(report)}",
        caption="\n".join(
            ["ms and MiB are per decoded token." + " Best settings:" * bool(best), *best]
        ),
        caption_justify="left",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
    )
    for heading in headings:
        result.add_column(heading, justify="right")
    for row in report["rows"]:
        result.add_row(
            row["placement"],
            *(f"{row[f'{phase}_tps']:.1f} ±{row[f'{phase}_spread']:.0%}" for phase in PHASES),
            f"{row['hit_rate']:.0%}",
            *(f"{ms:.1f}" for ms in row["token_ms"].values()),
            f"{row['uploaded_mib_per_token']:.1f}",
            f"{row['share_of_limit']:.0%}",
        )
    return result


def show(report: Report) -> None:
    console = TextConsole(width=min(WIDTH, TextConsole().width))
    if report["rows"]:
        console.print(_table(report), end="\n\n")
    if speeds := report.get("generating_tps"):
        console.print(f"Generating, {report['kind']}:")
        for name, speed in speeds.items():
            console.print(f"  {name:40}{speed:8.1f} tokens/s")
        console.print(f"\n{report['verdict']}")


def save_chart(report: Report, path: StrPath) -> None:
    rows = report["rows"][::-1]
    with figure_at(path, size=(9, 3)) as figure:
        figure.suptitle(f"{report['model']}{_budget(report)} ({report['kind']})")
        for axes, phase in zip(figure.subplots(1, 2, sharey=True), PHASES, strict=True):
            speeds = [row[f"{phase}_tps"] for row in rows]
            spread = [row[f"{phase}_spread"] * row[f"{phase}_tps"] for row in rows]
            colours = [
                "C1" if row["placement"] in ("hybrid", "fused-cpu") else "C0" for row in rows
            ]
            bars = axes.barh([row["placement"] for row in rows], speeds, xerr=spread, color=colours)
            axes.bar_label(bars, fmt="%.0f", padding=4)
            axes.margins(x=0.15)
            axes.set_xlabel(f"{PHASES[phase]}, tokens/s")

"""`llamahybrid bench`."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from llamahybrid._cli import flags
from llamahybrid._formats.files import read_text
from llamahybrid._native import devices, kernels, rates
from llamahybrid._planning.hardware import cpu_name, usable_cores
from llamahybrid._settings.draft_config import AUTO
from llamahybrid._tools.bench import report, runs, verdict
from llamahybrid._tools.charts import check_chart


def main(arguments: Sequence[str]) -> None:
    parser = flags.new_parser("bench", "model.gguf")
    flags.add_model_flags(parser, ["n_threads", "flash_attn", "use_mmap", "rpc_servers"])
    add = parser.add_argument_group("benchmark").add_argument
    add(
        "--expert-mib",
        type=flags.positive,
        default=0,
        metavar="N",
        help="compare the placements with this much VRAM for experts, instead of the plan",
    )
    add(
        "-p",
        "--n-prompt",
        type=flags.positive,
        default=512,
        metavar="N",
        help="tokens to prefill; default: 512",
    )
    add(
        "-n",
        "--n-gen",
        type=flags.positive,
        default=128,
        metavar="N",
        help="tokens to decode; default: 128",
    )
    add("-r", "--repetitions", type=flags.positive, default=3, metavar="N", help="default: 3")
    add(
        "-ub",
        "--ubatch-size",
        type=flags.positive,
        metavar="N",
        help="default: the best for each placement",
    )
    add(
        "--placements",
        nargs="+",
        choices=runs.PLACEMENTS + runs.WITHOUT_GPU,
        metavar="NAME",
        help=f"default: {' '.join(runs.PLACEMENTS)}; without a GPU: {' '.join(runs.WITHOUT_GPU)}",
    )
    add("--text", metavar="FILE", help="take the tokens from this text")
    add("--json", action="store_true")
    add("--chart", metavar="FILE", help="also draw the speeds, as PNG, SVG or PDF")
    args = parser.parse_args(arguments)

    if args.chart:
        check_chart(args.chart)
    model = flags.model_arguments(args)
    if args.ubatch_size:
        model |= dict.fromkeys(["n_batch", "n_ubatch"], args.ubatch_size)
    text = read_text(args.text) if args.text else None
    comparison = (
        None
        if args.expert_mib or args.placements
        else verdict.PlanComparison(model, args.mtp_file or AUTO)
    )
    gpus = devices.gpus(model.get("rpc_servers"))
    placements = comparison.placements if comparison else args.placements or runs.PLACEMENTS
    args.expert_mib = comparison.expert_mib if comparison else args.expert_mib
    bench = runs.Bench(model, args.expert_mib, text)
    if args.chart and not placements:
        raise ValueError(
            "--chart draws placements, and this model needs none here: give --expert-mib"
        )
    needs_gpu = bool({*placements} - {*runs.WITHOUT_GPU})
    if needs_gpu and not gpus:
        raise RuntimeError(
            f"no GPU that this build can use; {devices.EMULATE}=rtx4060-laptop models one, "
            "and without --expert-mib the CPU is timed"
        )
    if needs_gpu and not args.expert_mib:
        parser.error("give --expert-mib, the GPU memory that every placement may use for experts")
    with Console(stderr=True).status("measuring bandwidths") as status:
        n_threads = model.get("n_threads") or usable_cores()
        gpu = rates.measure_gpu(gpus[0], n_threads) if needs_gpu else None
        ram_gbps = max(cpu.read_gbps for cpu in rates.measure_cpu(n_threads))
        sizes = {"n_prompt": args.n_prompt, "n_reply": args.n_gen, "n_rounds": args.repetitions}
        rows = bench.compare(placements, **sizes, announce=status.update)
        outcome = comparison.run(bench, rows, **sizes, announce=status.update) if comparison else {}
    result = {
        "kind": devices.kind_of_figures(),
        "model": Path(args.model).name,
        "device": gpus[0].description if needs_gpu or (comparison and gpus) else cpu_name(),
        "expert_kernels": kernels.in_use(),
        "expert_mib": args.expert_mib,
        **sizes,
        "rates": {"ram_gbps": ram_gbps, **(dataclasses.asdict(gpu) if gpu else {})},
        "rows": [
            report.describe(
                row,
                report.limit_tps(row, bench.facts, gpu, ram_gbps),
                report.pcie_limit_tps(row, bench.facts, gpu, args.n_prompt),
            )
            for row in rows
        ],
        **outcome,
    }
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        report.show(result)
    if args.chart:
        report.save_chart(result, args.chart)

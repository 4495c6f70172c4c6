"""`llamahybrid plan`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import json
import os
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from llamahybrid._cli import downloads, draft_flags, flags, setting_flags
from llamahybrid._cli import quants as quant_table
from llamahybrid._cli.file_names import one_line
from llamahybrid._native import devices
from llamahybrid._planning import costs, hardware, quants
from llamahybrid._planning.machine import Machine
from llamahybrid._planning.plan import (
    AGENT_CONTEXT,
    Planned,
    load_request,
    make_plan,
    plan_for_agents,
)
from llamahybrid._planning.planner import Planner
from llamahybrid._settings.load import LoadSettings
from llamahybrid._store.headers import Headers
from llamahybrid._tools.bench import tuning
from llamahybrid._tools.terminal import printable

DESCRIBED_FROM = "rtx5060ti-pcie3"
QUANTISED_KV = {"type_k": "q8_0", "type_v": "q8_0"}
KEYS = {
    "vram_mib": "free VRAM",
    "link_gbps": "PCIe bandwidth in GB/s: about 7 for 3.0 x8, 25 for 4.0 x16",
    "vram_gbps": "VRAM bandwidth in GB/s",
    "ram_gbps": "RAM bandwidth in GB/s",
    "cpu_threads": "physical cores",
}


def _parser() -> argparse.ArgumentParser:
    parser = flags.new_parser("plan", "unsloth/Qwen3.6-35B-A3B-MTP-GGUF")
    flags.add_model_flags(parser)
    draft_flags.add(parser)
    parser.add_argument(
        "--tune",
        action="store_true",
        help="time the plan and its closest alternatives, and remember the fastest",
    )
    parser.add_argument("--json", action="store_true")
    add = parser.add_argument_group(
        "another machine", f"Values that you leave out are those of the emulated {DESCRIBED_FROM}."
    ).add_argument
    for key, means in (
        KEYS | {"ram_mib": "free RAM", "disk_gbps": "disk read speed in GB/s"}
    ).items():
        add(
            f"--{key.replace('_', '-')}",
            type=flags.positive_real if "gbps" in key else flags.positive,
            metavar="N",
            help=means,
        )
    return parser


def _machine(args: argparse.Namespace, given: LoadSettings) -> Machine:
    if described := [f"{key}={value}" for key in KEYS if (value := getattr(args, key))]:
        if args.tune:
            raise ValueError("--tune measures this machine, so it cannot be given another")
        os.environ[devices.EMULATE] = ",".join([devices.emulation() or DESCRIBED_FROM, *described])
    machine = Machine.here(given.rpc_servers, given.n_threads)
    if args.ram_mib:
        machine = dataclasses.replace(machine, ram=hardware.Ram(*[args.ram_mib << 20] * 3))
    return dataclasses.replace(machine, given_disk_gbps=args.disk_gbps)


def main(arguments: Sequence[str]) -> None:
    flags.place_named(args := _parser().parse_args(arguments))
    given = setting_flags.given(args)
    machine = _machine(args, given)
    if args.tune or not args.hf_repo:
        path = flags.model_arguments(args)["model_path"]
        report, text = _report(args, path, machine, None)
    else:
        with tempfile.TemporaryDirectory() as folder:
            report, text = _report_from_headers(args, given, machine, Path(folder))
    print(json.dumps(report, indent=2) if args.json else printable(text))


def _report_from_headers(
    args: argparse.Namespace, given: LoadSettings, machine: Machine, folder: Path
) -> tuple[dict[str, Any], str]:
    repository = downloads.repository_of(args)
    model, headers = downloads.named_model(args, repository), Headers(repository, folder)
    machine, rows = quants.with_disk_of(repository, machine), []
    if not model:
        rows = quant_table.compared(repository, headers, given, machine)
        model = quants.recommended(rows).file
    report, text = _report(args, str(headers.path_of(model)), machine, (repository.name, model))
    if rows:
        name = f"{repository.name}:{quants.recommended(rows).name}"
        report |= {"quants": [dataclasses.asdict(row) for row in rows], "recommended": name}
        text = f"{quant_table.table(rows)}\n\n{one_line(name)}\n{text}"
    return report, text


def _report(
    args: argparse.Namespace, path: str, machine: Machine, on_hub: tuple[str, str] | None
) -> tuple[dict[str, Any], str]:
    """As data, and as text. `on_hub` is the repository and the file that `path` stands for."""
    given = setting_flags.given(args).but(draft=draft_flags.config(args))
    request = load_request(path, given)
    planned, tuned = make_plan(request, machine), []
    if args.tune and planned.choice.is_from_options:
        with Console(stderr=True).status("") as status:
            tuned = tuning.tune(planned.planner, status.update)
        planned = make_plan(request, machine)
    plan, choice, planner, source = planned.plan, planned.choice, planned.planner, planned.drafter
    if args.cpu_threads and not given.n_threads:
        plan.settings.update(n_threads=args.cpu_threads, n_threads_batch=args.cpu_threads)
    if args.tune and not tuned:
        plan = dataclasses.replace(
            plan, notes=(*plan.notes, "this placement has no alternatives to tune against")
        )

    alternatives = [
        option
        for option in planner.options()
        if option.kind != choice.layout.kind and choice.layout.kind != costs.ALL_GPU
    ]
    config = dataclasses.replace(
        request.draft_config, source=str(source.path or source.kind) if source else None
    )
    changes = [f"{name}={value!r}" for name, value in draft_flags.changed(config).items()]
    draft = (
        f"DraftConfig({config.source!r}, {', '.join(changes)})" if changes else repr(config.source)
    )
    call = [
        *map(repr, on_hub or [path]),
        *(f"{name}={value!r}" for name, value in plan.settings.items()),
    ]
    words = [*setting_flags.spell(plan.settings), draft_flags.spell(config)]
    model = ["-hf", on_hub[0], "-hff", on_hub[1]] if on_hub else ["-m", path]
    report = dataclasses.asdict(plan) | {
        "kind": devices.kind_of_figures(),
        "predicted": [_prediction(planner, layout) for layout in (choice.layout, *alternatives)],
        "longer_contexts": _longer_contexts(planned),
        "quantised_kv": _with_other_settings(planned, [QUANTISED_KV] * (not given.type_k)),
        "served_n_ctx": plan_for_agents(request, machine).settings.n_ctx,
        "disk": _disk(planned),
        "tuned": tuned,
        "python": f"Llama{'.from_pretrained' * bool(on_hub)}({', '.join(call)}, draft={draft})",
        "server": shlex.join(["llamahybrid", "serve", *model, *itertools.chain(*words)]),
    }
    del report["features"]
    uses = f"Python:\n  {report['python']}\nServer:\n  {report['server']}"
    return report, f"{plan}\n\n{_speeds(report)}\n\n{uses}"


def _prediction(planner: Planner, layout: costs.Layout) -> dict[str, Any]:
    return {
        "placement": layout.kind,
        "n_cpu_moe": layout.n_host_layers,
        "moe_cache_mib": layout.cache_bytes // costs.MIB,
        "hit_rate": costs.expected_hits(planner.facts, layout),
        "decode_tps": 1 / planner.seconds(layout),
    }


def _with_other_settings(
    planned: Planned, changes: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """What each would leave of the speed, where it fits."""
    request, rows = planned.planner.request, []
    for change in changes:
        settings = request.settings.but(**{"n_ctx": _wanted_context(planned)} | change)
        with contextlib.suppress(ValueError):
            other = make_plan(
                dataclasses.replace(request, settings=settings), planned.planner.machine
            )
            if other.choice.needs.host.total <= planned.planner.machine.ram.total:
                rows.append(
                    {"n_ctx": settings.n_ctx, **_prediction(other.planner, other.choice.layout)}
                )
    return rows


def _wanted_context(planned: Planned) -> int:
    trained = planned.planner.facts.number("context_length")
    return max(planned.settings.n_ctx or 0, min(AGENT_CONTEXT, trained))


def _longer_contexts(planned: Planned) -> list[dict[str, Any]]:
    n_ctx, trained = planned.settings.n_ctx or 0, planned.planner.facts.number("context_length")
    sizes = sorted({2 * n_ctx, 4 * n_ctx, _wanted_context(planned)})
    return _with_other_settings(
        planned, [{"n_ctx": size} for size in sizes if 0 < n_ctx < size <= trained]
    )


def _disk(planned: Planned) -> dict[str, float] | None:
    planner, layout = planned.planner, planned.choice.layout
    if not layout.ram_bytes:
        return None
    fitting = (layout.ram_bytes + layout.cache_bytes) / layout.host_expert_bytes(planner.facts)
    weights = sum(each.size for each in planner.facts.tensors.values())
    return {
        "gbps": planner.machine.disk_gbps(planner.request.path),
        "bytes_per_token": costs.disk_bytes(planner.facts, layout),
        "share_of_token": planned.disk_seconds / planned.token_seconds,
        "fitting_size_bytes": min(1, fitting) * weights,
    }


def _speeds(report: dict[str, Any]) -> str:
    lines = [f"Predicted from {report['kind']} rates, without a drafter:"]
    for row in report["predicted"]:
        cache = ", {moe_cache_mib:,} MiB with {hit_rate:.0%} hits" if row["moe_cache_mib"] else ""
        lines.append(
            ("  {placement:14}{decode_tps:7.1f} tokens/s   n_cpu_moe {n_cpu_moe}" + cache).format(
                **row
            )
        )
    for key, more in (("longer_contexts", ""), ("quantised_kv", "   with -ctk q8_0 -ctv q8_0")):
        for row in report[key]:
            change = row["decode_tps"] / report["predicted"][0]["decode_tps"] - 1
            moved = f", {row['placement']}" * (row["placement"] != report["placement"])
            lines.append(
                f"  with -c {row['n_ctx']:<6}{row['decode_tps']:7.1f} tokens/s   {change:+.0%}{moved}{more}"
            )
    if report["served_n_ctx"] != report["settings"]["n_ctx"]:
        lines.append(f"Without -c, serve takes {report['served_n_ctx']:,} tokens, for agents.")
    if disk := report["disk"]:
        lines.append(
            f"A token reads {disk['bytes_per_token'] / 1e6:,.0f} MB from disk, at {disk['gbps']:.1f} GB/s: "
            f"{disk['share_of_token']:.0%} of its time."
        )
        if disk["share_of_token"] >= costs.SLOW_DISK_SHARE:
            lines.append(
                f"A quant of {disk['fitting_size_bytes'] / 1e9:.0f} GB would need next to none, "
                f"and be about {1 / (1 - disk['share_of_token']):.1f} times as fast."
            )
    lines += [f"Tuning, {report['kind']}:"] * bool(report["tuned"])
    for row in report["tuned"]:
        settings = ", ".join(f"{name} {value}" for name, value in row["settings"].items())
        lines.append(f"  {row['placement']:14}{row['decode_tps']:7.1f} tokens/s   {settings}")
    return "\n".join(lines)

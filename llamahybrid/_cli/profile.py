"""`llamahybrid profile`: record, show, merge, compare, convert and plot."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich import box
from rich.table import Table

from llamahybrid._cli import flags
from llamahybrid._formats import traces
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._formats.profile import PROFILE, Profile
from llamahybrid._store import named_profiles
from llamahybrid._tools.profiling import analysis, plots
from llamahybrid._tools.terminal import TextConsole, printable

ACTIONS = {
    "record": ("make a profile from text; it needs no GPU", "-m model.gguf --text app.py -o code"),
    "show": ("describe profiles; by default, all of a model's", "-m model.gguf"),
    "merge": ("average profiles", "code.moeprof prose.moeprof -o mixed.moeprof"),
    "compare": (
        "estimate the hit rate of a cache filled from one profile on another's text",
        "code.moeprof prose.moeprof",
    ),
    "convert": (
        "make a profile from a Strata profile or a llama.cpp trace",
        "hot.strata -m model.gguf -o code",
    ),
    "plot": (
        "draw a heat map, hits against cache size, or the matrix of hits",
        "code.moeprof -o heat.png",
    ),
}
SHARES_SHOWN, USUAL_SHARE = (0.05, 0.1, 0.17, 0.25, 0.5), 0.17


def _parser() -> argparse.ArgumentParser:
    parser, actions = flags.parser_with_actions("profile", ACTIONS)
    flags.add_model_flags(actions["record"])
    actions["record"].add_argument(
        "--text", action="extend", nargs="+", required=True, metavar="FILE"
    )
    actions["record"].add_argument(
        "-n",
        "--tokens",
        type=flags.positive,
        default=4096,
        metavar="N",
        help="the most tokens to read; default: 4096",
    )
    for name, action in actions.items():
        add = action.add_argument
        if name != "record":
            add(
                "profiles",
                nargs=1 if name == "convert" else "*" if name == "show" else "+",
                metavar="PROFILE",
                help="a profile's file or, with -m, its name",
            )
            add("-m", "--model", metavar="GGUF")
        if name in ("record", "merge", "convert", "plot"):
            add(
                "-o",
                "--output",
                required=True,
                metavar="FILE",
                help="PNG, SVG or PDF"
                if name == "plot"
                else "a file or, with -m, a profile's name",
            )
        if name in ("compare", "plot"):
            add(
                "--on",
                action="extend",
                nargs="+",
                metavar="PROFILE",
                help="the profiles to test on; default: the same ones",
            )
            add(
                "--share",
                type=flags.positive_real,
                default=USUAL_SHARE,
                metavar="F",
                help="the share of the experts that the cache holds; default: 0.17",
            )
            add(
                "--moe-cache-mib",
                type=flags.positive_real,
                metavar="N",
                help="the cache's size, instead of --share; it needs -m",
            )
        if name in ("record", "show", "compare"):
            add("--json", action="store_true")
    actions["merge"].add_argument("--weights", nargs="+", type=flags.positive_real, metavar="F")
    actions["plot"].add_argument("--kind", choices=["heat", "hits", "matrix"], default="heat")
    return parser


def main(arguments: Sequence[str]) -> None:
    args = _parser().parse_args(arguments)
    {
        "record": _record,
        "show": _show,
        "merge": _merge,
        "compare": _compare,
        "convert": _convert,
        "plot": _plot,
    }[args.action](args)


def _path(args: argparse.Namespace, profile: str) -> Path:
    return named_profiles.path_of(profile, read_facts(args.model)) if args.model else Path(profile)


def _output(args: argparse.Namespace) -> Path:
    PROFILE.check_output(path := _path(args, args.output))
    return path


def _load(
    args: argparse.Namespace, names: Sequence[str], like: Profile | None = None
) -> dict[str, Profile]:
    stems = [Path(name).stem for name in names]
    loaded = {}
    for label, name in zip(stems if len({*stems}) == len(stems) else names, names, strict=True):
        loaded[label] = profile = Profile.load(_path(args, name))
        like = like or profile
        if args.action != "show" and not profile.scores.any():
            raise ValueError(f"the profile {name} is empty")
        if args.action != "show" and profile.scores.shape != like.scores.shape:
            raise ValueError(f"{name} is for another model: {profile} and {like}")
    return loaded


def _share(args: argparse.Namespace) -> float:
    if args.moe_cache_mib and not args.model:
        raise ValueError("--moe-cache-mib needs the model: add -m")
    if args.share > 1:
        raise ValueError(f"--share must be at most 1, not {args.share}")
    if not args.moe_cache_mib:
        return float(args.share)
    return float(
        min(1, args.moe_cache_mib * 2**20 / max(1, sum(read_facts(args.model).expert_bytes)))
    )


def _record(args: argparse.Namespace) -> None:
    from llamahybrid._tools.profiling.recording import Recorder

    model = flags.model_arguments(args)
    output = _output(args)
    with Recorder(**model) as recorder, TextConsole(stderr=True).status("recording") as status:
        profile, n_tokens = recorder.profile_of(
            args.text, args.tokens, lambda done: status.update(f"{done:,} tokens")
        )
    profile.save(output)
    print(
        json.dumps({"path": str(output), "tokens": n_tokens})
        if args.json
        else f"Wrote {printable(output)} from {n_tokens:,} tokens"
    )


def _print_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*headings, title=title, box=box.SIMPLE_HEAD, min_width=len(title))
    for row in rows:
        table.add_row(*row)
    TextConsole().print(table)


def _show(args: argparse.Namespace) -> None:
    if not (args.profiles or args.model):
        raise ValueError("name a profile, or a model with -m")
    names = args.profiles or sorted(
        path.stem for path in named_profiles.folder_of(read_facts(args.model)).glob("*.moeprof")
    )
    reports = [
        {
            "name": label,
            "path": str(_path(args, name)),
            "n_layer": len(profile.scores),
            "n_expert": profile.scores.shape[1],
            "experts_used": int(np.count_nonzero(profile.scores)),
            "hits_by_share": {
                share: analysis.hit_rate(profile, profile, share) for share in SHARES_SHOWN
            },
        }
        for name, (label, profile) in zip(
            dict.fromkeys(names), _load(args, list(dict.fromkeys(names))).items(), strict=True
        )
    ]
    if args.json:
        print(json.dumps(reports, indent=2))
    for report in () if args.json else reports:
        about = "{name}: {n_layer} layers of {n_expert} experts, {experts_used:,} used\n  {path}"
        print(printable(about.format(**report)))
        print(
            "  cached share and hits:",
            ", ".join(f"{share:.0%} {hits:.0%}" for share, hits in report["hits_by_share"].items()),
        )
    if not (reports or args.json):
        print("This model has no profiles yet.")


def _merge(args: argparse.Namespace) -> None:
    profiles = list(_load(args, args.profiles).values())
    if len(weights := args.weights or [1] * len(profiles)) != len(profiles):
        raise ValueError(f"there are {len(profiles)} profiles and {len(weights)} weights")
    analysis.merged(profiles, weights).save(output := _output(args))
    print(f"Wrote {printable(output)}")


def _rows_and_columns(args: argparse.Namespace) -> tuple[dict[str, Profile], dict[str, Profile]]:
    rows = _load(args, args.profiles)
    return rows, _load(args, args.on, next(iter(rows.values()))) if args.on else rows


def _compare(args: argparse.Namespace) -> None:
    (rows, columns), share = _rows_and_columns(args), _share(args)
    hits = analysis.matrix([*rows.values()], [*columns.values()], share)
    if args.json:
        print(
            json.dumps(
                {"share": share, "filled_from": [*rows], "used_on": [*columns], "hit_rates": hits},
                indent=2,
            )
        )
        return
    cells = [
        [name, *(f"{rate:.0%}" for rate in rates)] for name, rates in zip(rows, hits, strict=True)
    ]
    _print_table(
        f"Hits of a fixed {share:.0%} cache",
        ["filled from", *(f"on {name}" for name in columns)],
        cells,
    )


def _convert(args: argparse.Namespace) -> None:
    scores = traces.read_any(args.profiles[0]).scores
    if args.model:  # other programs leave out MTP blocks
        facts = read_facts(args.model)
        shape = facts.number("block_count"), facts.number("expert_count")
        if scores.shape not in (shape, (facts.n_layer, shape[1])):
            raise ValueError(
                f"{args.profiles[0]} is for {len(scores)} layers of {scores.shape[1]} experts, "
                f"and the model has {shape[0]} of {shape[1]}"
            )
        scores = np.pad(scores, ((0, shape[0] - len(scores)), (0, 0)))
    Profile(scores).save(output := _output(args))
    print(f"Wrote {printable(output)}")


def _plot(args: argparse.Namespace) -> None:
    (rows, columns), share = _rows_and_columns(args), _share(args)
    if args.kind == "matrix":
        plots.hit_matrix(args.output, rows, columns, share)
    else:
        (plots.heat_map if args.kind == "heat" else plots.hit_curves)(args.output, rows, share)
    print(f"Wrote {printable(args.output)}")

"""`llamahybrid draft`: train, tune, eval and cluster."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llamahybrid._cli import draft_flags, flags
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._llama import Llama
from llamahybrid._settings import draft_config
from llamahybrid._store.folders import clusters_path
from llamahybrid._tools.terminal import printable
from llamahybrid._tools.training import clustering, evaluation, jobs, prompts
from llamahybrid._tools.training.work import console

ACTIONS = {
    "train": ("make a drafter for a model that has none", "-m model.gguf -o drafter.gguf"),
    "tune": (
        "fit a drafter to your text, with a LoRA",
        "-m model.gguf --drafter drafter.gguf --text notes.md -o mine.dlra",
    ),
    "eval": ("report a drafter's acceptance and speed", "-m model.gguf --drafter drafter.gguf"),
    "cluster": (
        "cluster the output head, so that a drafter reads only a part of it",
        "-m model.gguf",
    ),
}
MINUTES = {"train": 110, "tune": 14, "cluster": 5}


def _parser() -> argparse.ArgumentParser:
    parser, actions = flags.parser_with_actions("draft", ACTIONS)
    for name, action in actions.items():
        flags.add_model_flags(action)
        action.add_argument(
            "--text",
            action="extend",
            nargs="+",
            default=[],
            required=name == "tune",
            metavar="FILE",
            help="plain text, source files, chat logs in .jsonl or .json, or folders of them",
        )
        if name in MINUTES:
            action.add_argument(
                "-o", "--output", type=Path, required=name != "cluster", metavar="FILE"
            )
            action.add_argument(
                "--minutes",
                type=flags.positive_real,
                default=MINUTES[name],
                metavar="N",
                help="default: %(default)s",
            )
        if name in ("eval", "cluster"):
            action.add_argument("--json", action="store_true")
    actions["tune"].add_argument("--drafter", required=True, metavar="GGUF")
    actions["tune"].add_argument(
        "--rank", type=flags.positive, default=4, metavar="N", help="default: 4"
    )
    draft_flags.add(actions["eval"])
    add = actions["eval"].add_argument
    add("-n", "--n-predict", type=flags.positive, default=128, metavar="N", help="default: 128")
    add(
        "--prompts",
        type=flags.positive,
        default=16,
        metavar="N",
        help="the most prompts to run; default: 16",
    )
    add("--no-activations", action="store_true", help="withhold the model's hidden states")
    add("--no-speed", action="store_true", help="report only the acceptance")
    add = actions["cluster"].add_argument
    add(
        "--size",
        type=flags.positive,
        default=draft_config.USUAL_CLUSTER_SIZE,
        metavar="N",
        help="tokens in a cluster; default: %(default)s",
    )
    add("--method", choices=clustering.METHODS, default="kmeans", help="default: kmeans")
    return parser


def main(arguments: Sequence[str]) -> None:
    args = _parser().parse_args(arguments)
    model = flags.model_arguments(args)
    if args.action == "eval":
        _evaluate(args, model)
        return
    if not (head := read_facts(model["model_path"]).head):
        raise ValueError(f"{model['model_path']} has no output head")
    job = jobs.Job(model, args.output or clusters_path(head, args.size), args.text, args.minutes)
    try:
        if args.action == "train":
            jobs.train(job)
        elif args.action == "tune":
            jobs.tune(job, args.drafter, args.rank)
        else:
            report = jobs.cluster(job, args.size, args.method)
            summary = (
                "Searching {topk} of {clusters} clusters reads {share_of_bytes:.1%} of the head, "
            )
            summary += "and keeps the top token {top_token_kept:.1%} of the time."
            print(json.dumps(report, indent=2) if args.json else summary.format(**report))
    except KeyboardInterrupt:
        console.print("Stopped. The same command goes on from here.")
        raise
    console.print(f"Wrote {job.output}")


def _evaluate(args: argparse.Namespace, model: dict[str, Any]) -> None:
    asked = prompts.held_out(args.text)[: args.prompts]
    draft = draft_flags.config(
        args, **({"mtp_activation_threshold": None} if args.no_activations else {})
    )
    settings: dict[str, Any] = (
        {"n_ctx": 4096 + args.n_predict} | model | {"moe_cache_profile": False}
    )
    with Llama(**settings, draft=draft) as llm:
        if not llm.plan.drafter:
            raise ValueError("this model has no drafter of its own: name one with --drafter")
        with console.status("") as status:
            tokens = [prompts.tokens_of(llm, prompt)[-4096:] for prompt in asked]
            report = evaluation.evaluate(
                llm, tokens, args.n_predict, status.update, timed=not args.no_speed
            )
    if args.json:
        print(json.dumps(report, indent=2))
        return
    print(f"{printable(report['drafter'])}, greedy, {report['steps']} verifications")
    print("accepted by position:", *(f"{share:.1%}" for share in report["acceptance_by_position"]))
    print(f"tokens per verification: {report['tokens_per_verification']:.2f}")
    if not args.no_speed:
        print(
            "{drafted_tps:.1f} tokens/s, {speed_ratio:.2f}x the {plain_tps:.1f} without it ({kind})".format(
                **report
            )
        )

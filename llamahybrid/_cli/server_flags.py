"""Reads the flags of llama-server that bear on the plan."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence

from llamahybrid._cli import Parser, draft_flags, flags, setting_flags
from llamahybrid._settings.kinds import SWITCH_WORDS

# Beside the load settings: each one's spellings, and its variables after LLAMA_ARG_.
VALUES = {
    "model": ("-m --model", "MODEL"),
    "hf_repo": ("-hf -hfr --hf-repo", "HF_REPO"),
    "hf_file": ("-hff --hf-file", "HF_FILE"),
    "hf_token": ("-hft --hf-token", ""),
    "hf_drafter": ("-hfd -hfrd --spec-draft-hf --hf-repo-draft", "SPEC_DRAFT_HF_REPO"),
    "spec_type": ("--spec-type", "SPEC_TYPE"),
    "drafter_batch": ("--spec-draft-n-ubatch", "SPEC_DRAFT_N_UBATCH"),
    "parallel": ("-np --parallel", "N_PARALLEL"),
    "prefill_rates": ("--moe-prefill-rates", ""),
    "mmproj": ("-mm --mmproj", "MMPROJ"),
    "alias": ("-a --alias", "ALIAS"),
    "log_file": ("--log-file", "LOG_FILE"),
    "remote_model": ("-mu --model-url -dr --docker-repo", "MODEL_URL DOCKER_REPO"),
    "planner": ("--models-planner", ""),
    "port": ("--port", "PORT"),
    "load_mode": ("-lm --load-mode", "LOAD_MODE"),
    "by_hand": (
        "-ot --override-tensor -dev --device -sm --split-mode -fit --fit",
        "OVERRIDE_TENSOR DEVICE SPLIT_MODE FIT",
    ),
}
SWITCHES = {
    "embeds": ("--embedding --embeddings --rerank --reranking", "EMBEDDINGS RERANKING"),
    "offline": ("--offline", "OFFLINE"),
    "no_mmproj": ("--no-mmproj --no-mmproj-auto", ""),
}


def _variable(names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"LLAMA_ARG_{name}") for name in names.split())), None)


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.Action]]:
    """Also its flags, by each of their spellings."""
    parser = Parser(prog="llamahybrid serve", add_help=False)
    actions = [*setting_flags.add(parser), *draft_flags.add(parser)]
    parser.set_defaults(drafter=_variable("SPEC_DRAFT_MODEL"))
    if n_max := _variable("SPEC_DRAFT_N_MAX"):
        parser.set_defaults(n_max=n_max)
    add = parser.add_argument
    for name, (spellings, variables) in VALUES.items():
        kind = int if name == "parallel" else str
        actions.append(add(*spellings.split(), dest=name, type=kind, default=_variable(variables)))
    for name, (spellings, variables) in SWITCHES.items():
        on = SWITCH_WORDS.get(_variable(variables) or "")
        actions.append(add(*spellings.split(), dest=name, action="store_true", default=on))
    return parser, {flag: action for action in actions for flag in action.option_strings}


def parse(words: Sequence[str]) -> tuple[argparse.Namespace, list[tuple[str, list[str]]]]:
    """Also gives the words in groups, each after the name of what it sets, or after ""."""
    if words and not words[0].startswith("-"):
        words = ["-hf" if flags.is_on_hub(words[0]) else "-m", *words]
    (parser, actions), rest = _parser(), iter(words)
    groups = []
    for word in rest:
        flag = word.replace("_", "-") if word.startswith("--") else word
        if action := actions.get(flag):
            value = None if action.nargs == 0 else next(rest, None)
            groups.append((action.dest, [flag] if value is None else [flag, value]))
        else:
            groups.append(("", [word]))
    args = parser.parse_args(["=".join(group) for name, group in groups if name])
    is_typed = any(name == "embeds" and "rerank" in group[0] for name, group in groups)
    args.ranks = is_typed or SWITCH_WORDS.get(_variable("RERANKING") or "")
    return args, groups

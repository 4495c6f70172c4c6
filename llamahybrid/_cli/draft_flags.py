"""Between a DraftConfig and its flags, which are the same for every command."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import Any

from llamahybrid._settings.draft_config import AUTO, DraftConfig


def threshold(text: str) -> int | str | None:
    return {"none": None, AUTO: AUTO}[text] if text in ("none", AUTO) else int(text)


def count(text: str) -> int | None:
    return None if text == "none" else int(text)


# By field: the spellings, what the value is, and the help. `adaptive` and `source` are apart.
FLAGS: dict[str, tuple[str, Callable[[str], Any], str]] = {
    "n_max": ("--spec-draft-n-max", int, "the most tokens in a draft"),
    "drafter_lora_path": ("--drafter-lora", str, "a .dlra file from `draft tune`"),
    "cluster_path": ("--drafter-clusters", str, "a file from `draft cluster -o`"),
    "mtp_cluster_size": ("--mtp-cluster-size", int, "tokens in a cluster"),
    "mtp_cluster_topk": ("--mtp-cluster-topk", int, "how many clusters to search"),
    "mtp_cluster_vocab_threshold": (
        "--mtp-cluster-vocab-threshold",
        count,
        "the smallest vocabulary that gets a clustered head, or none",
    ),
    "mtp_min_output_tokens": (
        "--mtp-min-output-tokens",
        count,
        "stop drafting when fewer tokens than this remain, or none",
    ),
    "mtp_activation_threshold": (
        "--mtp-activation-threshold",
        threshold,
        "the least model width at which the drafter gets hidden states, auto or none",
    ),
    "mtp_shared_kv_prompt_threshold": (
        "--mtp-shared-kv-prompt-threshold",
        threshold,
        "the position after which the drafter shares the KV cache, auto or none",
    ),
}
FIXED_LENGTH = "--no-adaptive-draft"
FIELDS = (*FLAGS, "adaptive")


def add(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    add = parser.add_argument_group("speculative decoding", "See docs/drafting.md.").add_argument
    drafter = add(
        *("-md", "--drafter", "--spec-draft-model", "--model-draft"),
        dest="drafter",
        metavar="GGUF",
        help="the drafter's file, or one of auto (the default), none, mtp and ngram",
    )
    unless_given: dict[str, Any] = {"default": argparse.SUPPRESS}
    fixed_length = add(
        FIXED_LENGTH,
        dest="adaptive",
        action="store_false",
        help="always draft the most tokens that are allowed",
        **unless_given,
    )
    actions = [drafter, fixed_length]
    for name, (flag, kind, about) in FLAGS.items():
        metavar = "FILE" if kind is str else "N"
        actions.append(add(flag, dest=name, type=kind, metavar=metavar, help=about, **unless_given))
    return actions


def given(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in FIELDS if hasattr(args, name)}


def config(args: argparse.Namespace, **settings: Any) -> DraftConfig:
    source = (
        None if args.drafter == "none" else args.drafter or getattr(args, "mtp_file", None) or AUTO
    )
    return DraftConfig(source, **given(args) | settings)


def changed(draft: DraftConfig) -> dict[str, Any]:
    usual = DraftConfig()
    return {
        name: value for name in FIELDS if (value := getattr(draft, name)) != getattr(usual, name)
    }


def spell(draft: DraftConfig) -> list[str]:
    words = [
        "--drafter",
        os.fspath(draft.source) if isinstance(draft.source, str | os.PathLike) else "none",
    ]
    for name, value in changed(draft).items():
        words += (
            [FLAGS[name][0], "none" if value is None else str(value)]
            if name in FLAGS
            else [FIXED_LENGTH]
        )
    return words

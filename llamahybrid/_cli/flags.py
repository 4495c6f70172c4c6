"""Flags that several commands share, spelled as llama.cpp spells them."""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Mapping
from typing import Any

from llamahybrid import _hub
from llamahybrid._cli import COMMANDS, Parser
from llamahybrid._draft_config import DraftConfig

ALL_LAYERS = 1 << 16


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def layer_count(text: str) -> int | None:
    return {"all": -1, "auto": None}[text] if text in ("all", "auto") else int(text)


def positive_real(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _texts(command: str, does: str, example: str) -> dict[str, Any]:
    return {
        "prog": f"llamahybrid {command}",
        "description": f"{does[0].upper()}{does[1:]}.",
        "epilog": f"example:\n  llamahybrid {command} {example}",
    }


def new_parser(command: str, example: str) -> argparse.ArgumentParser:
    return Parser(**_texts(command, COMMANDS[command], example))


def parser_with_actions(
    command: str, actions: Mapping[str, tuple[str, str]]
) -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """`actions` gives what each does, and an example."""
    first, (_, example) = next(iter(actions.items()))
    parser = new_parser(command, f"{first} {example}")
    add = parser.add_subparsers(dest="action", required=True, metavar="ACTION").add_parser
    return parser, {
        name: add(name, help=about[0], **_texts(f"{command} {name}", *about))
        for name, about in actions.items()
    }


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = (group := parser.add_argument_group("model")).add_argument
    named = group.add_mutually_exclusive_group(required=True)
    named.add_argument("-m", "--model", metavar="GGUF")
    named.add_argument(
        "-hf",
        "--hf-repo",
        metavar="REPO[:QUANT]",
        help="from the Hugging Face hub; default: Q4_K_M",
    )
    add("-t", "--threads", type=positive, metavar="N", help="default: the physical cores")
    add("-fa", "--flash-attn", choices=["on", "off", "auto"], default="auto")
    add("--no-mmap", action="store_true", help="read the weights into memory, pinned if it can be")
    add("--rpc", metavar="HOST:PORT,...", help="use the devices of these ggml RPC servers")
    add("-v", "--verbose", action="store_true", help="show llama.cpp's log")


def model_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Without those that are left to the planner."""
    args.model = args.model or _hub.download_named(args.hf_repo)
    arguments = {
        "model_path": args.model,
        "n_threads": args.threads,
        "n_threads_batch": args.threads,
        "flash_attn": {"on": True, "off": False}.get(args.flash_attn),
        "use_mmap": False if args.no_mmap else None,
        "rpc_servers": args.rpc,
        "verbose": args.verbose,
    }
    return {name: value for name, value in arguments.items() if value is not None}


def add_placement_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("placement", "Whatever is left out is planned.").add_argument
    add("-c", "--ctx-size", dest="n_ctx", type=int, metavar="N", help="0 is the model's own")
    add("-ub", "--ubatch-size", dest="n_ubatch", type=positive, metavar="N")
    add("-ngl", "--n-gpu-layers", type=layer_count, metavar="N")
    add("-ncmoe", "--n-cpu-moe", type=int, metavar="N", help="layers whose experts stay in RAM")
    add("-cmoe", "--cpu-moe", dest="n_cpu_moe", action="store_const", const=ALL_LAYERS)
    add("--moe-cache-mib", type=float, metavar="N", help="GPU memory for the expert cache")
    add("--moe-cache-hybrid", action="store_const", const=True, help="the default with a cache")
    add(
        "--moe-cache-upload-mib",
        type=float,
        metavar="N",
        help="uploads per token (at most 16, unless given)",
    )
    add("--moe-cache-cpu-share", type=float, metavar="F", help="use llama.cpp's own cache")
    add("--moe-cache-profile", metavar="FILE", help="or a name: start from it, and save to it")


def placement_arguments(args: argparse.Namespace) -> dict[str, Any]:
    prefixes = ("n_ctx", "n_ubatch", "n_gpu_layers", "n_cpu_moe", "moe_cache_")
    return {
        name: value
        for name, value in vars(args).items()
        if name.startswith(prefixes) and value is not None
    }


def add_draft_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("drafting").add_argument
    add(
        "-md",
        "--drafter",
        default="auto",
        metavar="GGUF",
        help="or auto (default), none, mtp, ngram",
    )
    add("--spec-draft-n-max", type=int, metavar="N", help="the longest draft")
    add("--drafter-lora", metavar="DLRA")


def draft_config(args: argparse.Namespace, **settings: Any) -> DraftConfig:
    source = None if args.drafter == "none" else args.drafter
    return DraftConfig(
        source, n_max=args.spec_draft_n_max, drafter_lora_path=args.drafter_lora, **settings
    )

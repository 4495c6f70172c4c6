"""Flags that several commands share, spelled as llama.cpp spells them."""

from __future__ import annotations

import argparse
from typing import Any

from llamahybrid._cli import COMMANDS

ALL_LAYERS = 1 << 16


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def new_parser(command: str, example: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"llamahybrid {command}",
        description=COMMANDS[command][0].upper() + COMMANDS[command][1:] + ".",
        epilog=f"example:\n  llamahybrid {command} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-m", "--model", required=True, metavar="GGUF")
    add("-t", "--threads", type=positive, metavar="N", help="default: the physical cores")
    add("-fa", "--flash-attn", choices=["on", "off"], default="on")
    add("--no-mmap", action="store_true", help="read the weights into memory, pinned if it can be")
    add("--rpc", metavar="HOST:PORT,...", help="use the devices of these ggml RPC servers")
    add("-v", "--verbose", action="store_true", help="show llama.cpp's log")


def model_arguments(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "model_path": args.model,
        "n_threads": args.threads,
        "n_threads_batch": args.threads,
        "flash_attn": args.flash_attn == "on",
        "use_mmap": not args.no_mmap,
        "rpc_servers": args.rpc,
        "verbose": args.verbose,
    }


def add_placement_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("placement").add_argument
    add("-ngl", "--n-gpu-layers", type=int, default=-1, metavar="N", help="default: all")
    add("-ncmoe", "--n-cpu-moe", type=int, metavar="N", help="layers whose experts stay in RAM")
    add("-cmoe", "--cpu-moe", dest="n_cpu_moe", action="store_const", const=ALL_LAYERS)
    add("--moe-cache-mib", type=float, metavar="N", help="GPU memory for the expert cache")
    add("--moe-cache-hybrid", action="store_const", const=True, help="the default with a cache")
    add("--moe-cache-upload-mib", type=float, metavar="N", help="uploads per token (default: 16)")
    add("--moe-cache-cpu-share", type=float, metavar="F", help="use llama.cpp's own cache")
    add("--moe-cache-profile", metavar="FILE", help="start from this profile, and save to it")


def placement_arguments(args: argparse.Namespace) -> dict[str, Any]:
    prefixes = ("n_gpu_layers", "n_cpu_moe", "moe_cache_")
    return {name: value for name, value in vars(args).items() if name.startswith(prefixes)}

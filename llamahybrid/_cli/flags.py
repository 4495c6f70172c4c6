"""Flags that several commands share, spelled as llama.cpp spells them."""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from llamahybrid._cli import COMMANDS, Parser, downloads, setting_flags
from llamahybrid._formats.gguf_facts import REPOSITORY
from llamahybrid._settings.load import SETTINGS


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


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


def add_hub_flags(add: Callable[..., object]) -> None:
    add("-hff", "--hf-file", metavar="FILE", help="a file of the repository, instead of a quant")
    add("-hft", "--hf-token", metavar="TOKEN", help="default: HF_TOKEN, or the hub's login")


def add_model_flags(parser: argparse.ArgumentParser, settings: Iterable[str] = SETTINGS) -> None:
    add = (group := parser.add_argument_group("model")).add_argument
    named = group.add_mutually_exclusive_group()
    # Outside the group, or the value of an unknown flag would be reported, and not that flag.
    add("named", nargs="?", metavar="MODEL", help="a GGUF, or OWNER/REPO[:QUANT]")
    named.add_argument("-m", "--model", metavar="GGUF")
    named.add_argument(
        "-hf",
        "--hf-repo",
        metavar="REPO[:QUANT]",
        help="a model on the Hugging Face hub; without a quant, a terminal asks which to download",
    )
    add_hub_flags(add)
    parser.set_defaults(refuse=parser.error)
    add("--offline", action="store_true", help="use only what has been downloaded")
    add("-v", "--verbose", action="store_true", help="show llama.cpp's log")
    setting_flags.add(parser, settings)


def is_on_hub(named: str) -> bool:
    return bool(REPOSITORY.fullmatch(named)) and not Path(named).exists()


def place_named(args: argparse.Namespace) -> None:
    """Puts the first argument where -m or -hf would."""
    if bool(args.named) == bool(args.model or args.hf_repo):
        args.refuse("name one model: as the first argument, with -m or with -hf")
    if named := args.named:
        args.named = None
        setattr(args, "hf_repo" if is_on_hub(named) else "model", named)
    downloads.check_flags(args)


def model_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """For `Llama`. It sets `args.model`, and `args.mtp_file` to a drafter that came with it."""
    given = setting_flags.given(args)
    place_named(args)
    args.mtp_file = None
    if args.hf_repo:
        args.model, args.mtp_file, _ = downloads.download(args, given, with_vision=False)
    return {"model_path": args.model, "verbose": args.verbose, **given.arguments()}

"""llama.cpp's flags for sampling, as a call's arguments."""

from __future__ import annotations

import argparse
import contextlib
import math
from typing import Any

FLAGS: dict[str, tuple[str, type]] = {
    "temperature": ("--temp --temperature", float),
    "top_k": ("--top-k", int),
    "top_p": ("--top-p", float),
    "min_p": ("--min-p", float),
    "typical_p": ("--typical --typical-p", float),
    "repeat_penalty": ("--repeat-penalty", float),
    "presence_penalty": ("--presence-penalty", float),
    "frequency_penalty": ("--frequency-penalty", float),
    "mirostat_mode": ("--mirostat", int),
    "mirostat_eta": ("--mirostat-lr", float),
    "mirostat_tau": ("--mirostat-ent", float),
    "seed": ("-s --seed", int),
}
USUAL_TEMPERATURE = 0.7


def add(parser: argparse.ArgumentParser) -> None:
    about = (
        f"By default, what the GGUF recommends; failing that, a temperature of {USUAL_TEMPERATURE}."
    )
    group = parser.add_argument_group("sampling", about)
    for name, (spellings, kind) in (FLAGS | {"last_n": ("--repeat-last-n", int)}).items():
        group.add_argument(*spellings.split(), dest=name, type=kind, metavar="N")


def parsed(words: str) -> dict[str, Any]:
    """For `/set NAME VALUE`, by the argument's name or the flag's. Ollama has `parameter` before it."""
    known = FLAGS | {"max_tokens": ("--n-predict --num-predict", int)}
    given = words.lower().replace("=", " ").removeprefix("parameter ").split()
    for name, (spellings, kind) in known.items():
        names = {name, *(each.lstrip("-").replace("-", "_") for each in spellings.split())}
        if len(given) == 2 and given[0].lstrip("-").replace("-", "_") in names:
            with contextlib.suppress(ValueError):
                if math.isfinite(value := kind(given[1])):
                    return {name: value}
            raise ValueError(f"{name} takes a {'whole ' * (kind is int)}number, not {given[1]}")
    raise ValueError(f"/set takes a name and a value. The names are {', '.join(known)}")


def options(args: argparse.Namespace, recommended: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name in FLAGS if (value := getattr(args, name)) is not None}
    return {"temperature": USUAL_TEMPERATURE} | recommended | given

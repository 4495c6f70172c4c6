"""Between load settings and the flags and variables that stand for them."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from llamahybrid._settings.kinds import SWITCH_WORDS
from llamahybrid._settings.load import SETTINGS, LoadSettings

FLAGS = [(name, flag) for name, setting in SETTINGS.items() for flag in setting.flags]


def _parse(name: str, text: str) -> Any:
    kind = SETTINGS[name].kind
    try:
        return kind.parse(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a value for {name}") from None


def add(parser: argparse.ArgumentParser, names: Iterable[str] = SETTINGS) -> list[argparse.Action]:
    group = parser.add_argument_group("settings", "Whatever is left out is planned.")
    actions = []
    for name in names:
        kind, about, flags = SETTINGS[name]
        for flag in flags:
            how: dict[str, Any] = {"action": "store_const", "const": flag.value}
            if flag.value is None:
                how = {"type": functools.partial(_parse, name), "metavar": kind.placeholder}
            about = about if flag is flags[0] else ""
            actions.append(
                group.add_argument(
                    *flag.spellings, dest=name, default=argparse.SUPPRESS, help=about, **how
                )
            )
    parser.set_defaults(setting_names=list(names))
    return actions


def _from_environment() -> Iterator[tuple[str, Any]]:
    """As llama-server reads it."""
    for name, (_, variable, value) in FLAGS:
        if variable and value is True and variable.replace("_ARG_", "_ARG_NO_") in os.environ:
            yield name, False
        elif variable and (text := os.environ.get(variable)):
            if value is None:
                try:
                    yield name, _parse(name, text)
                except argparse.ArgumentTypeError as error:
                    raise ValueError(f"{variable}: {error}") from None
            elif (on := SWITCH_WORDS.get(text.lower())) or value is True:
                yield name, on and value


def given(args: argparse.Namespace) -> LoadSettings:
    """A flag wins over its variable."""
    values = dict(_from_environment()) | vars(args)
    return LoadSettings(**{name: values[name] for name in args.setting_names if name in values})


def spell(arguments: Mapping[str, Any]) -> list[list[str]]:
    """A flag, with its value if it takes one, for each setting that has a flag."""
    spelled = []
    for name, value in arguments.items():
        kind, _, flags = SETTINGS[name]
        for flag in reversed(flags):  # a switch, if one stands for this value
            if flag.value is None:
                spelled.append([flag.spellings[0], kind.spell(value)])
                break
            if value is flag.value if isinstance(flag.value, bool) else value >= flag.value:
                spelled.append([flag.spellings[0]])
                break
    return spelled

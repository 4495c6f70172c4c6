"""The `llamahybrid` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from llamahybrid import __version__
from llamahybrid._tools.terminal import printable

COMMANDS = {
    "chat": "talk to a model in the terminal",
    "serve": "run llama.cpp's OpenAI-compatible server, with the hybrid cache",
    "plan": "show which quant and which settings suit a machine",
    "pull": "download a model from the Hugging Face hub",
    "list": "list the models that have been downloaded",
    "rm": "remove a model that has been downloaded",
    "cache": "show or clear the prompts that --cache-disk has kept",
    "bench": "measure whether the plan is faster here than llama.cpp",
    "profile": "record, show, merge, compare, convert and plot expert profiles",
    "draft": "train, tune and evaluate drafters for speculative decoding",
    "doctor": "show the build, the GPUs and their bandwidths, and why a GPU is not used",
    "run": "run a Python program, with `import llama_cpp` giving this package",
}
USER_ERRORS = (ValueError, RuntimeError, OSError, ImportError)
WORD_FLAG = re.compile(r"-[a-z]{2,6}")


class _UnknownFlag(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        parser.error(f"unrecognized arguments: {self.option_strings[0]}")


class Parser(argparse.ArgumentParser):
    def __init__(self, **texts: Any) -> None:
        super().__init__(
            formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **texts
        )

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse would read an unknown flag of llama.cpp's, such as -ctx, as -c with a value."""
        for word in filter(WORD_FLAG.fullmatch, sys.argv[1:] if args is None else args):
            with contextlib.suppress(argparse.ArgumentError):  # the parser has this flag
                hidden: dict[str, Any] = dict.fromkeys(["default", "help"], argparse.SUPPRESS)
                self.add_argument(word, action=_UnknownFlag, nargs=0, **hidden)
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see --help)\n")


def _write_utf8_to_pipes() -> None:
    """Windows would use the ANSI code page, which lacks most of what a model can say."""
    for stream in (sys.stdout, sys.stderr):
        if (
            isinstance(stream, io.TextIOWrapper)
            and not stream.isatty()
            and "PYTHONIOENCODING" not in os.environ
        ):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


@contextlib.contextmanager
def reporting_errors(command: str) -> Iterator[None]:
    _write_utf8_to_pipes()
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # it would log every retry
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(message)}\n"
    try:
        yield
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except USER_ERRORS as error:
        sys.exit(f"llamahybrid {command}: error: {printable(' '.join(str(error).splitlines()))}")
    except KeyboardInterrupt:
        sys.exit(130)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(
        prog="llamahybrid",
        description="Run mixture-of-experts GGUF models that do not fit the GPU.",
        epilog="commands:\n"
        + "\n".join(f"  {name:9}{does}" for name, does in COMMANDS.items())
        + "\n\nexample:\n  llamahybrid chat unsloth/Qwen3.6-35B-A3B-MTP-GGUF",
    )
    parser.add_argument("--version", action="version", version=f"llamahybrid {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see COMMAND --help")
    words = [*(sys.argv[1:] if argv is None else argv)]  # here `list` may be the command
    command = parser.parse_args(words[:1]).command  # the other words are that command's to judge
    if command == "run":  # the program's own warnings and errors are shown as Python shows them
        importlib.import_module(f"{__name__}.run").main(words[1:])
        return
    with reporting_errors(command):
        importlib.import_module(f"{__name__}.{command}").main(words[1:])

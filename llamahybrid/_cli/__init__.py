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
    "bench": "measure whether the plan is faster here than llama.cpp",
    "profile": "record, show, merge, compare, convert and plot expert profiles",
    "draft": "train, tune and evaluate drafters",
    "doctor": "print the build, the devices and their bandwidths",
    "run": "run a Python program, with `import llama_cpp` giving this package",
}
USER_ERRORS = (ValueError, RuntimeError, OSError, ImportError)


class Parser(argparse.ArgumentParser):
    def __init__(self, **texts: Any) -> None:
        super().__init__(
            formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **texts
        )

    def _get_option_tuples(self, option_string: str) -> Any:
        """argparse would read an unknown flag of llama.cpp's, such as -ctx, as -c with a value."""
        is_a_word = re.fullmatch(r"-[a-z]{2,6}", option_string)
        return [] if is_a_word else super()._get_option_tuples(option_string)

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
    args = parser.parse_args(argv)
    if (
        args.command == "run"
    ):  # the program's own warnings and errors are shown as Python shows them
        importlib.import_module(f"{__name__}.run").main(args.arguments)
        return
    with reporting_errors(args.command):
        importlib.import_module(f"{__name__}.{args.command}").main(args.arguments)

"""`llamahybrid chat`: a conversation in the terminal, or one turn for each line of piped input."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import sys
from collections.abc import Iterator, Sequence

from llamahybrid._cli import draft_flags, flags, sampling_flags
from llamahybrid._cli.conversation import Conversation, notes
from llamahybrid._formats.files import STANDARD_INPUT, read_text, text_lines
from llamahybrid._llama import Llama
from llamahybrid._store.folders import cache_folder


def _edit_lines() -> None:
    with contextlib.suppress(ImportError, OSError):  # Windows's console edits lines itself
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")
        readline.set_history_length(1000)
        (path := cache_folder("chat-history")).parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        readline.read_history_file(path)
        atexit.register(readline.write_history_file, path)


def _typed() -> Iterator[str]:
    _edit_lines()
    notes.print("Ctrl+C stops a reply, /help lists the commands, and /exit leaves.")
    while True:
        try:
            print()
            line = input("> ")
            while line.endswith("\\"):
                line = f"{line[:-1]}\n{input('  ')}"
        except KeyboardInterrupt:
            notes.print("\n/exit or Ctrl+D leaves.")
        except EOFError:
            print()
            return
        else:
            yield line


def _parser() -> argparse.ArgumentParser:
    parser = flags.new_parser("chat", "unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q4_K_M")
    flags.add_model_flags(parser)
    draft_flags.add(parser)
    add = parser.add_argument_group("conversation").add_argument
    add("-sys", "--system-prompt", metavar="TEXT")
    add("-p", "--prompt", metavar="TEXT", help="answer this and leave")
    add("-f", "--file", metavar="FILE", help="the same, after any -p; - is the standard input")
    add("-n", "--n-predict", type=int, metavar="N", help="the most tokens in a reply")
    add("--reasoning", choices=["on", "off"], help="default: as the model's template has it")
    add("--reasoning-budget", type=int, default=-1, metavar="N", help="the most tokens to think")
    sampling_flags.add(parser)
    return parser


def main(arguments: Sequence[str]) -> None:
    args = _parser().parse_args(arguments)
    piped = text_lines(STANDARD_INPUT, sys.maxsize)
    text = args.file and read_text(args.file)
    only = "\n\n".join(filter(None, [args.prompt, text]))
    at_keyboard = not (only or args.file) and sys.stdin.isatty()
    settings = flags.model_arguments(args)
    if args.reasoning:
        settings["chat_template_kwargs"] = {"enable_thinking": args.reasoning == "on"}
    with notes.status("loading"):
        llm = Llama(**settings, draft=draft_flags.config(args))
    with llm:
        notes.print(
            f"{llm.plan.placement}: {llm.plan.reason}. Context {llm.n_ctx():,}, drafter {llm.plan.drafter or 'none'}."
        )
        usual_last_n = llm.metadata.get("general.sampling.penalty_last_n", llm.last_n_tokens_size)
        llm.last_n_tokens_size = int(usual_last_n if args.last_n is None else args.last_n)
        options = sampling_flags.options(args, llm.recommended_sampling)
        options |= (
            {"thinking_budget_tokens": args.reasoning_budget} if args.reasoning_budget >= 0 else {}
        )
        conversation = Conversation(
            llm, args.system_prompt, options | {"max_tokens": args.n_predict}
        )
        if only or args.file:
            for question in filter(None, [only.strip()]):
                conversation.answer(question)
        else:
            _converse(conversation, _typed() if at_keyboard else piped, at_keyboard=at_keyboard)


def _converse(conversation: Conversation, lines: Iterator[str], *, at_keyboard: bool) -> None:
    for line in filter(None, map(str.strip, lines)):
        if line.lower() in ("/exit", "/quit", "/bye"):
            return
        try:
            conversation.take(line)
        except (ValueError, OSError) as error:  # too long a question, or no such file
            if not at_keyboard:
                raise
            notes.print(f"error: {error}")

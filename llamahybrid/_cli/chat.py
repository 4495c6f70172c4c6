"""`llamahybrid chat`: a conversation in the terminal, or one turn for each line of piped input."""

from __future__ import annotations

import argparse
import os
import stat
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from llamahybrid._cli import downloads, draft_flags, flags, line_editor, sampling_flags
from llamahybrid._cli.conversation import Conversation, notes
from llamahybrid._formats.files import STANDARD_INPUT, read_text, text_lines
from llamahybrid._llama import Llama
from llamahybrid._settings.load import LoadSettings

SILENT_PIPE_SECONDS = 3
WAITING = "Waiting for the standard input to end. If there is none, add < " + os.devnull


def _parser() -> argparse.ArgumentParser:
    parser = flags.new_parser("chat", "unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q4_K_M")
    flags.add_model_flags(parser)
    draft_flags.add(parser)
    add = parser.add_argument_group("conversation").add_argument
    add("-sys", "--system-prompt", metavar="TEXT")
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    add(
        "-p",
        "--prompt",
        **repeatable,
        metavar="TEXT",
        help="answer this, with any piped text, and exit",
    )
    add(
        "-f",
        "--file",
        **repeatable,
        metavar="FILE",
        help="like -p, from a file; - is the standard input",
    )
    add(
        "-mm",
        "--mmproj",
        metavar="FILE|auto",
        help="the model's vision file, for images; auto downloads it with a model from the hub",
    )
    add("--image", **repeatable, metavar="FILE", help="an image for the first question")
    add("-n", "--n-predict", type=int, metavar="N", help="the most tokens in a reply")
    add("--reasoning", choices=["on", "off"], help="default: as the model's template has it")
    add(
        "--reasoning-budget", type=int, default=-1, metavar="N", help="the most tokens of reasoning"
    )
    sampling_flags.add(parser)
    return parser


def _input_is_redirected() -> bool:
    try:
        return not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)  # a terminal, or /dev/null
    except (AttributeError, OSError):  # there is none
        return False


def _single_question(prompts: list[str], files: list[str]) -> str:
    texts = [*prompts, *map(read_text, files)]
    if STANDARD_INPUT not in files and _input_is_redirected():
        # A program that starts this one may leave a pipe open without meaning to write to it.
        (reminder := threading.Timer(SILENT_PIPE_SECONDS, notes.print, [WAITING])).start()
        try:
            texts.append(read_text(STANDARD_INPUT))
        finally:
            reminder.cancel()
    return "\n\n".join(filter(None, texts)).strip()


def _vision_file(args: argparse.Namespace) -> str:
    if args.mmproj != "auto":
        return str(args.mmproj)
    if not args.hf_repo:
        raise ValueError("--mmproj auto needs a model from the hub: give the vision file's path")
    if not (path := downloads.download(args, LoadSettings(), with_vision=True).vision):
        raise ValueError(f"{args.hf_repo} has no vision file")
    return path


def main(arguments: Sequence[str]) -> None:
    args = _parser().parse_args(arguments)
    asks_once = any(args.prompt) or bool(args.file)
    question = _single_question(args.prompt, args.file) if asks_once else ""
    settings = flags.model_arguments(args)
    if args.mmproj:
        settings["mmproj"] = _vision_file(args)
    if args.reasoning:
        settings["chat_template_kwargs"] = {"enable_thinking": args.reasoning == "on"}
    with notes.status("loading") as status:
        settings["load_progress"] = lambda share: status.update(f"loading: {share:.0%}")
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
        for path in args.image:
            conversation.attach(path)
        if question:
            conversation.answer(question)
        elif not asks_once:
            _converse(conversation)


def _trimmed(turn: str) -> str:
    """Pasted code keeps the indentation of its first line."""
    return turn.lstrip("\n").rstrip() if "\n" in turn.strip() else turn.strip()


def _turns(lines: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Each turn, and whether it stood between triple quotes, which make it no command."""
    for line in (lines := iter(lines)):
        if is_quoted := line.lstrip().startswith(line_editor.QUOTES):
            while line_editor.is_open(line):
                if (more := next(lines, None)) is None:
                    raise ValueError(f"the input ends before the closing {line_editor.QUOTES}")
                line = line.removesuffix("\n") + "\n" + more
            text, _, rest = (
                line.lstrip().removeprefix(line_editor.QUOTES).rpartition(line_editor.QUOTES)
            )
            line = line if rest.strip() else text  # text after them makes them part of it
        if turn := _trimmed(line):
            yield turn, is_quoted


def _converse(conversation: Conversation) -> None:
    at_keyboard = sys.stdin.isatty()
    lines = text_lines(STANDARD_INPUT, sys.maxsize)
    if line_editor.is_available():
        lines = line_editor.typed_turns()
    for line, is_quoted in _turns(lines):
        if not is_quoted and line.lower() in ("/exit", "/quit", "/bye"):
            return
        try:
            (conversation.answer if is_quoted else conversation.take)(line)
        except (ValueError, OSError) as error:  # too long a question, or no such file
            if not at_keyboard:
                raise
            notes.print(f"error: {error}")

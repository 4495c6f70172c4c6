"""`llamahybrid chat`: a conversation in the terminal, or one turn for each line of piped input."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console

from llamahybrid._cli import flags
from llamahybrid._llama import Llama
from llamahybrid._native import devices

notes = Console(stderr=True, style="dim", highlight=False, markup=False, soft_wrap=True)


class Conversation:
    def __init__(self, llm: Llama, system: str | None, sampling: dict[str, Any]) -> None:
        self.llm = llm
        self.sampling = sampling
        self.opening = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []

    def answer(self, question: str) -> None:
        asked = {"role": "user", "content": question}
        before = self.llm.cache_stats()
        pieces: list[str] = []
        times: list[float] = []
        try:
            for piece in self._stream([*self.opening, *self.turns, asked]):
                times.append(devices.now())
                pieces.append(piece)
                print(piece, end="", flush=True)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        print(flush=True)
        self.turns += [asked, {"role": "assistant", "content": "".join(pieces)}]

        facts = []
        if len(times) > 1:
            kind = " (modelled)" if devices.emulation() else ""
            facts.append(f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s{kind}")
        after = self.llm.cache_stats()
        hits, misses = after.hits - before.hits, after.misses - before.misses
        facts.append(f"hit rate {hits / (hits + misses):.0%}" if hits + misses else "no cache")
        notes.print(f"[{', '.join(facts)}]")

    def _stream(self, messages: list[dict[str, str]]) -> Iterator[str]:
        for chunk in self.llm.create_chat_completion(messages, stream=True, **self.sampling):
            if piece := chunk["choices"][0]["delta"].get("content"):
                yield piece


def questions() -> Iterator[str]:
    if not sys.stdin.isatty():
        for line in sys.stdin.buffer:
            yield line.decode("utf-8-sig", errors="replace")
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() history and line editing)
    notes.print("Ctrl+C stops a reply, /clear starts afresh, /exit or Ctrl+D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            yield input("\n> ")


def main(arguments: Sequence[str]) -> None:
    parser = flags.new_parser("chat", "-m model.gguf --moe-cache-mib 3200")
    flags.add_model_flags(parser)
    flags.add_placement_flags(parser)
    add = parser.add_argument_group("conversation").add_argument
    add("-c", "--ctx-size", type=int, default=8192, metavar="N", help="default: 8192")
    add("-sys", "--system-prompt", metavar="TEXT")
    add("-p", "--prompt", metavar="TEXT", help="answer this and leave")
    add("-n", "--n-predict", type=int, metavar="N", help="the most tokens in a reply")
    add("--temp", type=float, default=0.7, metavar="F", help="default: 0.7")
    add("-s", "--seed", type=int, metavar="N")
    args = parser.parse_args(arguments)

    if not devices.gpus(args.rpc):
        notes.print("No GPU that this build can use: running on the CPU.")
    settings = flags.model_arguments(args) | flags.placement_arguments(args)
    sampling = {"max_tokens": args.n_predict, "temperature": args.temp, "seed": args.seed}
    with contextlib.closing(Llama(**settings, n_ctx=args.ctx_size)) as llm:
        conversation = Conversation(llm, args.system_prompt, sampling)
        for question in filter(None, map(str.strip, [args.prompt] if args.prompt else questions())):
            if question == "/exit":
                break
            if question == "/clear":
                conversation.turns.clear()
                continue
            try:
                conversation.answer(question)
            except ValueError as error:  # the context is full, say
                if args.prompt or not sys.stdin.isatty():
                    raise
                notes.print(f"error: {error}. /clear starts afresh.")

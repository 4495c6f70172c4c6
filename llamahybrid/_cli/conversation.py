"""The turns of `llamahybrid chat`, its commands and its status line."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llamahybrid._cli import display
from llamahybrid._formats import chats
from llamahybrid._formats.chats import Messages
from llamahybrid._llama import Llama
from llamahybrid._native import devices
from llamahybrid._tools.terminal import TextConsole

COMMAND = re.compile(r"/([\w?-]*)(?:\s+(.*))?", re.DOTALL)  # a path has a second slash
ESCAPED_COMMAND = re.compile(r"//[\w?]")  # and not a comment in pasted code
HELP = """/system [TEXT|none]  show, set or remove the system prompt
/think [on|off]      let the model reason before it answers, or not
/save FILE           write the conversation, as JSON
/load FILE           go on from such a file
/retry               answer the last question again
/clear               forget the turns so far
/plan                show the settings
/exit                leave, as Ctrl+D does
Ctrl+C stops a reply, \\ continues a line, and // starts a question with a slash."""
REPLY_ROOM = 1 / 4  # of the context, at least
TEMPLATE_TOKENS = 8  # around a message, roughly
CONTEXT_IS_FULL = (
    "The context is full, so the model no longer sees the oldest turns. /save keeps them."
)
notes = TextConsole(stderr=True, style="dim", soft_wrap=True)


class Meter:
    """The status line of one reply."""

    def __init__(self, llm: Llama) -> None:
        self._llm, self._before = llm, self._counts(llm)
        self._first: tuple[float, int, int] | None = None
        self._facts = ""

    @property
    def text(self) -> str:
        progress = self._llm._engine.prefill_progress()
        count = ": {:,} of {:,} tokens".format(*progress) if progress else ""
        return self._facts or f"reading the prompt{count}"

    @staticmethod
    def _counts(llm: Llama) -> list[int]:
        cache, drafts = llm.cache_stats(), llm.draft_stats()
        return [
            cache.hits,
            cache.hits + cache.misses,
            drafts.accepted,
            drafts.drafted,
            cache.disk_bytes,
        ]

    def update(self) -> None:
        now, position = devices.now(), self._llm.n_tokens
        hits, uses, accepted, drafted, from_disk = (
            after - before
            for after, before in zip(self._counts(self._llm), self._before, strict=True)
        )
        self._first = start, first_position, before_reply = self._first or (
            now,
            position,
            from_disk,
        )
        facts = [f"hit rate {hits / uses:.0%}" if uses else "no cache"]
        if self._llm.cache_stats().ram_bytes:
            megabytes = (from_disk - before_reply) / max(1, position - first_position) / 1e6
            facts = facts * bool(uses) + [f"{megabytes:.1f} MB a token from disk"]
        if position > first_position:
            kind = " (modelled)" if devices.emulation() else ""
            facts.insert(0, f"{(position - first_position) / (now - start):.1f} tokens/s{kind}")
        facts += [f"{accepted / drafted:.0%} of drafts accepted"] if drafted else []
        self._facts = f"[{', '.join(facts)}]"


class Conversation:
    def __init__(self, llm: Llama, system: str | None, options: dict[str, Any]) -> None:
        self.llm, self.options = llm, options
        self.opening = [{"role": "system", "content": system}] if system else []
        self.turns: Messages = []  # all of them, also those that the context has no room for
        self._first_in_context = 0

    def answer(self, question: str) -> None:
        self._reply_after(self.turns, {"role": "user", "content": question})

    def _reply_after(self, turns: Messages, asked: dict[str, str]) -> None:
        """Nothing changes if that fails."""
        first, said = self._first_that_fits(turns, asked), ""
        messages = [
            {"role": each["role"], "content": each["content"]}
            for each in (*self.opening, *turns[first:], asked)
        ]
        meter, ending = Meter(self.llm), None
        try:
            chunks = self.llm.create_chat_completion(messages, stream=True, **self.options)
            if first > self._first_in_context:
                notes.print(CONTEXT_IS_FULL)
            with display.showing(lambda: meter.text) as show:
                for chunk in chunks:
                    delta, ending = (
                        chunk["choices"][0]["delta"],
                        chunk["choices"][0]["finish_reason"],
                    )
                    for key in filter(delta.get, ("reasoning_content", "content")):
                        show(delta[key], key != "content")
                        meter.update()
                    said += delta.get("content") or ""
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        self.turns = [*turns, asked, {"role": "assistant", "content": said}]
        self._first_in_context = first
        notes.print(
            meter.text + {"length": " (cut short by -n or -c)", None: " (stopped)"}.get(ending, "")
        )

    def _first_that_fits(self, turns: Messages, asked: dict[str, str]) -> int:
        def size(messages: Messages) -> int:
            texts = (each["content"].encode(errors="replace") for each in messages)
            return sum(len(self.llm.tokenize(text)) + TEMPLATE_TOKENS for text in texts)

        first, n_ctx = self._first_in_context, self.llm.n_ctx()
        if (used := size([*self.opening, *turns[first:], asked])) > n_ctx * (1 - REPLY_ROOM):
            while first < len(turns) and used > n_ctx / 2:  # much at once: the rest is read again
                used -= size(turns[first : first + 2])
                first += 2
        return first

    def take(self, line: str) -> None:
        """A command is never sent to the model."""
        if not (command := COMMAND.fullmatch(line)):
            return self.answer(line[1:] if ESCAPED_COMMAND.match(line) else line)
        actions: dict[str, Callable[[str], object]] = {
            "system": self._system,
            "think": self._think,
            "save": self._save,
            "load": self._load,
            "retry": self._retry,
            "clear": self._clear,
            "plan": lambda _: notes.print(repr(self.llm.plan)),
            "help": lambda _: notes.print(HELP),
        }
        if action := actions.get(command[1].lower()):
            action(command[2] or "")
        else:
            notes.print(f"/{command[1]} is no command. These are:\n{HELP}")

    def _system(self, text: str) -> None:
        if text:
            self.opening = [] if text == "none" else [{"role": "system", "content": text}]
        notes.print(f"System prompt: {self.opening[0]['content'] if self.opening else 'none'}")

    def _think(self, word: str) -> None:
        if word.lower() not in ("", "on", "off"):
            raise ValueError("/think takes on or off")
        thinks = self.llm.chat_template_kwargs.get("enable_thinking", True)
        thinks = word.lower() == "on" if word else not thinks
        self.llm.chat_template_kwargs["enable_thinking"] = thinks
        notes.print(f"Thinking is {'on' if thinks else 'off'}.")

    def _retry(self, _: str) -> None:
        if not self.turns:
            notes.print("There is nothing to retry.")
            return
        self._reply_after(self.turns[:-2], self.turns[-2])

    def _clear(self, _: str) -> None:
        self.turns, self._first_in_context = [], 0

    def _save(self, name: str) -> None:
        chats.save_conversation(path := _path(name), [*self.opening, *self.turns])
        notes.print(f"Saved {path}.")

    def _load(self, name: str) -> None:
        messages = chats.load_conversation(_path(name))
        n_opening, self._first_in_context = len(messages) % 2, 0
        self.opening, self.turns = messages[:n_opening], messages[n_opening:]
        notes.print(f"Loaded {len(self.turns) // 2} questions and their answers.")


def _path(name: str) -> Path:
    if not name:
        raise ValueError("/save and /load need the name of a file")
    return Path(name.strip("\"'")).expanduser().absolute()

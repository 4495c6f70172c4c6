"""The turns of `llamahybrid chat`, its commands and its status line."""

from __future__ import annotations

import base64
import bisect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llamahybrid._cli import display, sampling_flags
from llamahybrid._formats import chats
from llamahybrid._formats.chats import Messages
from llamahybrid._formats.files import read_text
from llamahybrid._llama import Llama
from llamahybrid._native import devices
from llamahybrid._replies import image_parts
from llamahybrid._tools.terminal import TextConsole

COMMAND = re.compile(r"/([\w?-]*)(?:\s+(.*))?", re.DOTALL)  # a path has a second slash
ESCAPED_COMMAND = re.compile(r"//[\w?]")  # and not a comment in pasted code
HELP = """/system [TEXT|none]  show, set or remove the system prompt
/think [on|off]      let the model reason before it answers, or not
/file PATH           add an image or a text file to the next question
/set [NAME VALUE]    show or change the sampling, as in /set temperature 0.2
/save FILE           write the conversation, as JSON
/load FILE           go on from such a file
/retry               answer the last question again
/undo                take back the files just added, or else the last turn
/clear               forget the turns so far
/plan                show the settings
/?                   show this list
/exit                leave, as Ctrl+D does
Ctrl+C stops a reply, \\ continues a line, and // starts a question with a slash.
Several lines between \"\"\" and \"\"\" are one question."""
REPLY_ROOM = 1 / 4  # of the context, at least
CONTEXT_IS_FULL = (
    "The context is full, so the model no longer sees the oldest turns. /save keeps them."
)
notes = TextConsole(stderr=True, style="dim", soft_wrap=True)


class Meter:
    """The status line of one reply."""

    def __init__(self, llm: Llama) -> None:
        self._llm, self._before = llm, self._counts(llm)
        self._first: tuple[float, int, int] | None = None
        self.text = "reading the prompt"

    def show_progress(self, n_read: int, n_prompt: int) -> None:
        self.text = f"reading the prompt: {n_read:,} of {n_prompt:,} tokens"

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
        self.text = f"[{', '.join(facts)}]"

    def finish(self) -> None:
        if not self._first:  # a reply without text has had no update
            self.update()


class Conversation:
    def __init__(self, llm: Llama, system: str | None, options: dict[str, Any]) -> None:
        self.llm, self.options = llm, options
        self.opening = [{"role": "system", "content": system}] if system else []
        self.turns: Messages = []  # all of them, also those that the context has no room for
        self._first_in_context = 0
        self._attached: list[dict[str, Any]] = []  # parts of the next question

    def answer(self, question: str) -> None:
        parts = [*self._attached, {"type": "text", "text": question}]
        is_text = all(part["type"] == "text" for part in parts)
        content = "\n\n".join(str(part["text"]) for part in parts) if is_text else parts
        self._reply_after(self.turns, {"role": "user", "content": content})
        self._attached = []

    def attach(self, name: str) -> None:
        """The conversation holds the file's content, so that `/save` keeps it."""
        data = image_parts.file_data(path := _path(name))
        if len(data) > image_parts.MOST_BYTES:
            raise ValueError(f"{path} is larger than {image_parts.MOST_BYTES >> 20} MiB")
        part: dict[str, Any]
        if kind := image_parts.media_type(data):
            if not self.llm._loader.encoder:
                raise ValueError("an image needs the model's vision file: start with --mmproj")
            url = f"data:{kind};base64,{base64.b64encode(data).decode()}"
            part = {"type": "image_url", "image_url": {"url": url}}
        else:
            part = {"type": "text", "text": f"{path.name}:\n{read_text(path).rstrip()}"}
        n_tokens = self.llm.count_chat_tokens(
            [{"role": "user", "content": part.get("text", [part])}]
        )
        if n_tokens >= (n_ctx := self.llm.n_ctx()):
            raise ValueError(
                f"{path} has {n_tokens:,} tokens, and the context (-c) holds {n_ctx:,}"
            )
        self._attached.append(part)
        notes.print(f"{path.name} goes with the next question: about {n_tokens:,} tokens.")

    def _reply_after(self, turns: Messages, asked: dict[str, Any]) -> None:
        """Nothing changes if that fails."""
        first, said = self._first_that_fits(turns, asked), ""
        messages = self._messages(turns[first:], asked)
        meter, ending = Meter(self.llm), None
        try:
            chunks = self.llm.create_chat_completion(
                messages, stream=True, prompt_progress=meter.show_progress, **self.options
            )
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
            meter.finish()
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        self.turns = [*turns, asked, {"role": "assistant", "content": said}]
        self._first_in_context = first
        notes.print(
            meter.text + {"length": " (cut short by -n or -c)", None: " (stopped)"}.get(ending, "")
        )

    def _messages(self, turns: Messages, asked: dict[str, Any]) -> Messages:
        return [
            {"role": each["role"], "content": each["content"]}
            for each in (*self.opening, *turns, asked)
        ]

    def _first_that_fits(self, turns: Messages, asked: dict[str, Any]) -> int:
        def share(first: int) -> float:
            n_tokens = self.llm.count_chat_tokens(self._messages(turns[first:], asked))
            return n_tokens / int(self.llm.n_ctx())

        if share(first := min(self._first_in_context, len(turns))) <= 1 - REPLY_ROOM:
            return first
        # Much goes at once, as the rest is then read again.
        starts = range(first, len(turns), 2)
        return first + 2 * bisect.bisect_left(starts, True, key=lambda at: share(at) <= 1 / 2)

    def take(self, line: str) -> None:
        """A command is never sent to the model."""
        if not (command := COMMAND.fullmatch(line)):
            return self.answer(line[1:] if ESCAPED_COMMAND.match(line) else line)
        actions: dict[str, Callable[[str], object]] = {
            "system": self._system,
            "think": self._think,
            "file": self.attach,
            "set": self._set,
            "undo": self._undo,
            "save": self._save,
            "load": self._load,
            "retry": self._retry,
            "clear": self._clear,
            "plan": lambda _: notes.print(repr(self.llm.plan)),
            "help": lambda _: notes.print(HELP),
            "?": lambda _: notes.print(HELP),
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

    def _set(self, words: str) -> None:
        if words:
            self.options |= sampling_flags.parsed(words)
        given = (f"{name} {value}" for name, value in self.options.items() if value is not None)
        notes.print(f"Sampling: {', '.join(given)}.")

    def _undo(self, _: str) -> None:
        if self._attached:
            self._attached = []
            notes.print("The next question has no files.")
        elif self.turns:
            self.turns, self._first_in_context = self.turns[:-2], 0
            notes.print("The last question and its answer are gone.")
        else:
            notes.print("There is nothing to undo.")

    def _retry(self, _: str) -> None:
        if not self.turns:
            notes.print("There is nothing to retry.")
            return
        self._reply_after(self.turns[:-2], self.turns[-2])

    def _clear(self, _: str) -> None:
        self.turns, self._first_in_context, self._attached = [], 0, []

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
        raise ValueError("this command needs the name of a file")
    return Path(name.strip("\"'")).expanduser().absolute()

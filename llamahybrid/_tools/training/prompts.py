"""What the model is asked to go on from: built-in questions, or samples of the user's text."""

from __future__ import annotations

import itertools
import json
import random
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from llamahybrid._formats.files import StrPath, read_text, text_files, text_lines
from llamahybrid._llama import Llama
from llamahybrid._replies.chat_request import prompt_for
from llamahybrid._tools.training import built_in

Messages = list[dict[str, str]]
Prompt = str | Messages  # a passage to continue, or a conversation to answer
MAX_PROMPTS = 8192
PASSAGE_CHARACTERS, MESSAGE_CHARACTERS, MAX_MESSAGES = 400, 2000, 3
ROLES = {
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    **dict.fromkeys(
        ("system", "developer", "tool", "function", "function_call", "observation"), ""
    ),
}
FIELDS = '"messages", "conversations", "role", "prompt", "instruction" or "text"'
LONGEST_LINE = 1 << 24
WHOLE_WORD = re.compile(rb" [a-z]{5,}")


def invented(llm: Llama, seed: int) -> Iterator[Prompt]:
    pieces = (llm.detokenize([token]) for token in range(llm.n_vocab()))
    words = [piece.decode().strip() for piece in pieces if WHOLE_WORD.fullmatch(piece)]
    rng = random.Random(seed)
    while True:
        yield built_in.conversation(rng, words)


def held_out(files: Sequence[StrPath]) -> list[Prompt]:
    return (
        sample(files, 0)
        if files
        else [[{"role": "user", "content": text}] for text in built_in.HELD_OUT]
    )


def sample(files: Sequence[StrPath], seed: int) -> list[Prompt]:
    """Spread evenly over the files, however large they are."""
    rng = random.Random(seed)
    kept: list[Prompt] = []
    for number, prompt in enumerate(_of_files(files)):
        if number < MAX_PROMPTS:
            kept.append(prompt)
        elif (place := rng.randrange(number + 1)) < MAX_PROMPTS:
            kept[place] = prompt
    rng.shuffle(kept)
    return kept


def tokens_of(llm: Llama, prompt: Prompt) -> list[int]:
    if not isinstance(prompt, str):
        if template := llm._template.get():
            return list(
                llm.tokenize(prompt_for(template, prompt).encode(errors="replace"), special=True)
            )
        prompt = "".join(f"{message['content']}\n\n" for message in prompt)
    return list(llm.tokenize(prompt.encode(errors="replace")))


def _of_files(paths: Sequence[StrPath]) -> Iterator[Prompt]:
    found_any = False
    for path in text_files(paths):
        found = _of_file(path)
        if (first := next(found, None)) is None:
            warnings.warn(f"{path} is skipped: it holds no user messages or text", stacklevel=2)
            continue
        found_any = True
        yield first
        yield from found
    if paths and not found_any:
        raise ValueError(f"{', '.join(map(str, paths))} holds no user messages or text")


def _of_file(path: StrPath) -> Iterator[Prompt]:
    suffix = Path(path).suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _of_records(_records(path, one_a_line=suffix != ".json"))
    return _passages(text_lines(path, PASSAGE_CHARACTERS))


def _records(path: StrPath, *, one_a_line: bool) -> Iterator[tuple[str, Any]]:
    """Each after its place."""
    texts = text_lines(path, LONGEST_LINE) if one_a_line else [read_text(path)]
    for number, text in enumerate(texts, 1):
        if not text.strip():
            continue
        try:
            value = json.loads(text.rstrip())
        except json.JSONDecodeError as error:
            if error.msg == "Extra data" and not one_a_line:  # JSON lines, under this name too
                yield from _records(path, one_a_line=True)
                return
            cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
            cause = "is cut short" if cut else f"is not JSON: {error.msg}, at column {error.colno}"
            raise ValueError(f"line {number + error.lineno - 1} of {path} {cause}") from None
        except RecursionError:
            raise ValueError(f"line {number} of {path} is nested too deeply") from None
        if one_a_line:
            yield f"line {number} of {path}", value
        else:
            for index, record in enumerate(value if isinstance(value, list) else [value], 1):
                yield f"record {index} of {path}", record


def _passages(lines: Iterable[str]) -> Iterator[str]:
    passage = ""
    for line in lines:
        passage += line
        if len(passage) >= PASSAGE_CHARACTERS:
            if passage.strip():
                yield passage
            passage = ""
    if passage.strip():
        yield passage


def _of_records(records: Iterable[tuple[str, Any]]) -> Iterator[Prompt]:
    """A record is a conversation (OpenAI's or ShareGPT's form), one message of one, or a text."""
    running: Messages = []
    for place, given in records:
        try:
            record = _lowered({"text": given} if isinstance(given, str) else given)
            if not (found := _messages(record)):
                yield from _passages(
                    part[at : at + PASSAGE_CHARACTERS]
                    for part in record["text"].splitlines(True)
                    for at in range(0, len(part), PASSAGE_CHARACTERS)
                )
                continue
            messages, is_whole = found
            history = [] if is_whole else running
            for message in filter(None, (_message(_lowered(each), place) for each in messages)):
                if history and history[-1]["role"] == message["role"]:
                    history.clear()  # templates insist on turns
                history.append(message)
                del history[:-MAX_MESSAGES]
                if message["role"] == "user":
                    yield list(itertools.dropwhile(lambda each: each["role"] != "user", history))
        except (TypeError, KeyError, AttributeError):
            raise ValueError(f"{place} is not JSON with {FIELDS}") from None


def _lowered(record: Any) -> Any:
    return {k.lower(): v for k, v in record.items()} if isinstance(record, dict) else record


def _messages(record: Any) -> tuple[Any, bool] | None:
    """Also whether they are a whole conversation."""
    if isinstance(record, list):
        return record, True
    if "role" in record or "from" in record:
        return [record], False
    if key := next((key for key in ("messages", "conversations") if key in record), None):
        return record[key], True
    if "text" in record or not (asked := record.get("prompt") or record.get("instruction")):
        return None
    if isinstance(asked, list):
        return asked, True
    parts = filter(None, [asked, record.get("input"), record.get("context")])
    return [{"role": "user", "content": "\n\n".join(parts)}], True


def _message(given: Any, place: str) -> dict[str, str] | None:
    content = given.get("content") or given.get("value") or given.get("text") or ""
    if not isinstance(content, str):
        content = "".join(part.get("text", "") for part in content)
    named = given.get("role") or given["from"]
    if (role := ROLES.get(named.strip().lower())) is None:
        raise ValueError(f"{place} has the role {named!r}, not user, assistant, system or tool")
    kept = role and content.strip()
    return {"role": role, "content": content[:MESSAGE_CHARACTERS]} if kept else None

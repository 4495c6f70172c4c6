"""Sessions as agents and RAG programs have them, and how much of their prompts is new."""

from __future__ import annotations

import random
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llamahybrid import Llama
from llamahybrid._engine.runner import shared_prefix

Messages = list[dict[str, Any]]


class Turn(NamedTuple):
    message: dict[str, Any]
    prompt: Sequence[int]
    n_computed: int  # of the prompt's tokens
    read: Sequence[int]  # the prompt, and what the model has read of its reply


class Session:
    def __init__(self, ask: Callable[[Messages], Turn], seed: int = 0) -> None:
        self._ask, self._random = ask, random.Random(seed)
        self._seen: list[Sequence[int]] = [[]]
        self.n_computed = self.n_new = 0

    def text(self, n_characters: int) -> str:
        return "".join(self._random.choices(string.ascii_lowercase + " " * 5, k=n_characters)) + "."

    def opening(self, n_characters: int = 1200) -> Messages:
        return [{"role": "system", "content": self.text(n_characters)}]

    def say(self, messages: Messages, text: str) -> Messages:
        """The conversation with this question and its reply."""
        turn = self._ask(messages := [*messages, {"role": "user", "content": text}])
        self.n_new += len(turn.prompt) - max(
            shared_prefix(each, turn.prompt) for each in self._seen
        )
        self.n_computed += turn.n_computed
        self._seen.append(turn.read)
        return [*messages, turn.message]


def conversation(session: Session) -> None:
    messages = session.opening()
    for _ in range(6):
        messages = session.say(messages, session.text(150))


def questions_on_a_document(session: Session) -> None:
    opening, document = session.opening(100), session.text(2000)
    for _ in range(5):
        session.say(opening, f"{document}\n\n{session.text(60)}")


def sub_agents_and_titles(session: Session) -> None:
    messages, helper, titler = session.opening(), session.opening(600), session.opening(200)
    for _ in range(4):
        messages = session.say(messages, session.text(150))
        session.say(titler, session.text(80))
        session.say(session.say(helper, session.text(100)), session.text(100))


def edited_history(session: Session) -> None:
    history = [session.opening()]
    for _ in range(5):
        history.append(session.say(history[-1], session.text(200)))
    session.say(history[-2], history[-1][-2]["content"])  # the last reply again
    for kept in (4, 1, 3, 0):
        session.say(session.say(history[kept], session.text(200)), session.text(100))


def new_conversations(session: Session) -> None:
    opening = session.opening()
    for _ in range(4):
        session.say(session.say(opening, session.text(100)), session.text(100))


def mixed(session: Session) -> None:
    for kind in (conversation, questions_on_a_document, sub_agents_and_titles, edited_history):
        kind(session)


KINDS = [
    conversation,
    questions_on_a_document,
    sub_agents_and_titles,
    edited_history,
    new_conversations,
    mixed,
]


def asking(llm: Callable[[], Llama], **options: Any) -> Callable[[Messages], Turn]:
    """`llm` is called for every request, so it may restart the model."""

    def ask(messages: Messages) -> Turn:
        reply: Any = (model := llm()).create_chat_completion(messages, **options)
        read = model.input_ids[: model.n_tokens].tolist()
        prompt = read[: reply["usage"]["prompt_tokens"]]
        return Turn(reply["choices"][0]["message"], prompt, reply["timings"]["prompt_n"], read)

    return ask


def asking_server(
    post: Callable[[str, dict[str, Any]], Any], **options: Any
) -> Callable[[Messages], Turn]:
    """`post` sends a body to a route of `serve`, and gives the reply's JSON."""

    def ask(messages: Messages) -> Turn:
        body = {"messages": messages, "verbose": True, "return_tokens": True, **options}
        native = (reply := post("v1/chat/completions", body))["__verbose"]
        prompt = post("tokenize", {"content": native["prompt"]})["tokens"]
        read = prompt + native["tokens"][:-1]
        return Turn(reply["choices"][0]["message"], prompt, reply["timings"]["prompt_n"], read)

    return ask

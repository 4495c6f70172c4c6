"""From tokens to text, one token at a time, at a cost that does not grow with the reply."""

from __future__ import annotations

import codecs
import dataclasses
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

CONTEXT_TOKENS = 8  # some tokenizers need the tokens before one to place its spaces
REPLACEMENT = "\ufffd".encode()


@dataclass(frozen=True)
class Logprobs:
    token: bytes  # may be a part of a character
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[bytes, float]] | None


@dataclass(frozen=True)
class Piece:
    token: int
    text: str  # a character that spans tokens belongs to the last of them
    logprobs: Logprobs | None = None


class Detokenizer:
    def __init__(
        self,
        detokenize: Callable[..., bytes],
        before: Sequence[int] = (),
        visible: Container[int] = (),
    ) -> None:
        """`visible` holds the special tokens that are to be spelled out."""
        self._detokenize, self._visible = detokenize, visible
        self._before = list(before[-CONTEXT_TOKENS:])
        self._unfinished: list[int] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")

    def add(self, token: int) -> str:
        self._unfinished.append(token)
        special = {"special": True} if token in self._visible else {}
        data = self._detokenize(self._unfinished, prev_tokens=self._before, **special)
        # A tokenizer that works in text has no other way to show a part of a character.
        if data.endswith(REPLACEMENT) and len(self._unfinished) < 4:
            return ""
        self._before = (self._before + self._unfinished)[-CONTEXT_TOKENS:]
        self._unfinished = []
        return self._decoder.decode(data)


class StopStrings:
    """Holds pieces back for as long as they could be the start of a stop string."""

    def __init__(
        self,
        stops: Iterable[str],
        answer_stops: Iterable[str] = (),
        is_in_answer: Callable[[Sequence[Piece], str], bool] = lambda _pieces, _ending: True,
    ) -> None:
        """`answer_stops` do not count in reasoning or in a tool call.

        `is_in_answer` gets the reply so far, and the end of its text from such a stop on.
        """
        self._anywhere, self._is_in_answer = set(stops), is_in_answer
        self._stops = [stop for stop in (*self._anywhere, *answer_stops) if stop]
        self._said: list[Piece] = []
        self._held: list[Piece] = []
        self.found = False

    def add(self, piece: Piece) -> list[Piece]:
        """The pieces that are now safe. Once a stop is found: all that are held, cut short."""
        self._held.append(piece)
        self._said.append(piece)
        text = "".join(held.text for held in self._held)
        if starts := [at for stop in self._stops if (at := self._find(stop, text)) >= 0]:
            self.found = True
            return self._cut(min(starts))
        safe = next(at for at in range(len(text) + 1) if self._could_start(text[at:]))
        released = []
        while self._held and len(self._held[0].text) <= safe:
            safe -= len(self._held[0].text)
            released.append(self._held.pop(0))
        return released

    def flush(self) -> list[Piece]:
        released, self._held = self._held, []
        return released

    def _find(self, stop: str, held: str) -> int:
        at = held.find(stop)
        while at >= 0 and not (stop in self._anywhere or self._is_in_answer(self._said, held[at:])):
            at = held.find(stop, at + 1)
        return at

    def _could_start(self, ending: str) -> bool:
        return not ending or any(stop.startswith(ending) for stop in self._stops)

    def _cut(self, length: int) -> list[Piece]:
        pieces = []
        for piece in self.flush():
            pieces.append(dataclasses.replace(piece, text=piece.text[:length]))
            length -= len(pieces[-1].text)
        return pieces

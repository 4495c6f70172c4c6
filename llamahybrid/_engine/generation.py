"""The token loop, which every generating call runs."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from typing import Any

from llamahybrid._engine.sampler import Sampler
from llamahybrid._engine.sequence import Logits, TokenSequence


class Speculation:
    """Without a drafter: plain decoding."""

    def __init__(self, sequence: TokenSequence) -> None:
        self._sequence = sequence

    def step(self, token: int, n_left: int) -> list[int]:
        """Decodes the token, with a draft of some of the `n_left` tokens that may follow."""
        self._sequence.step(token, [])
        return []

    def accept(self) -> None:
        """The next token of the draft is the model's own choice."""
        self._sequence.accept()


def generate(
    sequence: TokenSequence,
    prompt: Sequence[int],
    sampler: Sampler,
    speculation: Speculation,
    *,
    max_tokens: int,
    marks: Iterable[int] = (),
) -> Generator[int, Sequence[int] | None, None]:
    """While it waits at a token, `sequence` ends just before that token and has its logits.

    Tokens sent to it follow the one it last gave.

    Every token is drawn from the model's own logits, as it would be without a drafter. A draft
    only saves the decode for as long as it agrees. For a greedy draft this is Leviathan's rule:
    q is 1 at the drafted token, so it is accepted with probability p, and any other token comes
    with its probability in the residual.
    """
    history = list(prompt)
    sequence.prefill(history, marks)
    has_images = sequence.embedded_until > 0
    draft: list[int] = []
    for n_left in reversed(range(max_tokens)):
        version = sequence.version
        token = sampler.draw(sequence)
        sent = yield token
        history.append(token)
        if not n_left:
            return
        if sent or sequence.version != version:  # or someone else has used the model meanwhile
            if has_images and not sent:
                raise RuntimeError("another call has taken this stream's images out of the model")
            history += sent or []
            draft = []
            sequence.prefill(history)
        elif draft and draft.pop(0) == token:
            speculation.accept()
        else:
            draft = speculation.step(token, n_left)


def should_stop(criteria: Any, sequence: Logits) -> bool:
    if criteria is None:
        return False
    return bool(criteria(sequence.tokens[: sequence.length], sequence.logits().copy()))

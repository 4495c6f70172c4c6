"""A reply's logprobs, in the shapes of OpenAI's chat completions and of its completions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llamahybrid._replies.text import Logprobs, Piece

Json = dict[str, Any]


def _spelled(token: bytes, prefix: str = "") -> str:
    """A part of a character is written as \\xc3, after the prefix."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return prefix + "".join(f"\\x{byte:02x}" for byte in token)


def chat_logprobs(pieces: Sequence[Piece]) -> Json | None:
    def entry(token: bytes, logprob: float | None) -> Json:
        return {"token": _spelled(token), "logprob": logprob, "bytes": list(token)}

    content = [
        entry(ranked.token, ranked.logprob)
        | {"top_logprobs": [entry(*other) for other in ranked.top or ()]}
        for piece in pieces
        if (ranked := piece.logprobs)
    ]
    return {"content": content, "refusal": None} if content else None


def _likeliest_and_chosen(ranked: Logprobs) -> dict[str, float | None] | None:
    if ranked.top is None:
        return None
    top: dict[str, float | None] = {}
    for token, logprob in ranked.top:
        top.setdefault(_spelled(token, "bytes:"), logprob)
    return top | {_spelled(ranked.token, "bytes:"): ranked.logprob}


def completion_logprobs(pieces: Sequence[Piece], offset: int) -> Json:
    """`offset` is that of the first piece's text."""
    columns: Json = {"tokens": [], "text_offset": [], "token_logprobs": [], "top_logprobs": []}
    for piece in pieces:
        if ranked := piece.logprobs:
            token = _spelled(ranked.token, "bytes:")
            row = token, offset, ranked.logprob, _likeliest_and_chosen(ranked)
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
        offset += len(piece.text)
    return columns

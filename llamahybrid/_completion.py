"""`create_completion`: a prompt from text, and results in OpenAI's shapes."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from llamahybrid._reply import Reply
from llamahybrid._text import Piece

Json = dict[str, Any]


def prompt_tokens(llm: Any, prompt: str | Sequence[int], suffix: str | None) -> list[int]:
    model = llm._model
    if not isinstance(prompt, str | Sequence) or isinstance(prompt, bytes):
        raise TypeError(f"prompt must be a string or a list of tokens, not {type(prompt).__name__}")
    markers = model.token_prefix(), model.token_suffix(), model.token_middle()
    if suffix is not None and min(markers) < 0:
        warnings.warn(
            "suffix is ignored: this model cannot fill in a middle", RuntimeWarning, stacklevel=2
        )
        suffix = None
    if isinstance(prompt, str):
        tokens = llm.tokenize(prompt.encode(), add_bos=False, special=True) if prompt else []
    else:
        tokens = list(prompt)
    if suffix is not None:
        before = [markers[0], *tokens]
        # After a newline, which is then dropped, no tokenizer puts a space before the suffix.
        n_dropped = len(newline := llm.tokenize(b"\n", add_bos=False))
        rest = llm.tokenize(b"\n" + suffix.encode(), add_bos=False)
        rest = (
            rest[n_dropped:]
            if rest[:n_dropped] == newline
            else llm.tokenize(suffix.encode(), add_bos=False)
        )
        after = [markers[1], *rest]
        tokens = [*(after + before if llm.spm_infill else before + after), markers[2]]
    elif tokens and not isinstance(prompt, str):
        return tokens
    if (model.add_bos_token() or not tokens) and model.token_bos() >= 0:
        tokens.insert(0, model.token_bos())
    if model.token_sep() >= 0 or model.add_eos_token():
        tokens.append(model.token_sep() if model.token_sep() >= 0 else model.token_eos())
    if not tokens:
        raise ValueError("the prompt is empty, and this model has no token to begin with")
    return list(tokens)


def wants_usage(options: Mapping[str, Any]) -> bool:
    return bool((options.get("stream_options") or {}).get("include_usage"))


class Completion:
    def __init__(self, llm: Any, options: Mapping[str, Any]) -> None:
        self._llm, self._options = llm, options
        self.reply = Reply(llm, prompt_tokens(llm, options["prompt"], options["suffix"]), options)

    def whole(self) -> Json:
        prompt, echo = self._options["prompt"], self._options["echo"]
        echoed = (
            self.reply.scored_prompt() if echo and self._options["logprobs"] is not None else []
        )
        if echoed and echoed[0].token == self._llm.token_bos() and len(echoed) > 1:
            first = echoed[1].logprobs and dataclasses.replace(
                echoed[1].logprobs, logprob=None, top=None
            )
            echoed[:2] = [dataclasses.replace(echoed[1], logprobs=first)]
        pieces = list(self._pieces())
        text = "".join(piece.text for piece in pieces)
        if echo:
            spelled = (
                prompt
                if isinstance(prompt, str)
                else self._llm.detokenize(prompt).decode(errors="ignore")
            )
            text = spelled + text
        logprobs = self._logprobs(echoed + pieces, 0 if echo else len(prompt))
        return self._result(text, logprobs, self.reply.finish_reason) | {"usage": self.reply.usage}

    def chunks(self) -> Generator[Json, None, None]:
        offset = len(self._options["prompt"])
        for piece in self._pieces():
            if piece.text or piece.logprobs:
                yield self._result(piece.text, self._logprobs([piece], offset), None)
            offset += len(piece.text)
        yield (last := self._result("", None, self.reply.finish_reason))
        if wants_usage(self._options):
            yield last | {"choices": [], "usage": self.reply.usage}

    def _pieces(self) -> Iterator[Piece]:
        for number, piece in enumerate(self.reply.pieces()):
            opens_text = number == 0 and len(self._options["prompt"]) == 0
            yield (
                dataclasses.replace(piece, text=piece.text.removeprefix(" "))
                if opens_text
                else piece
            )

    def _logprobs(self, pieces: Sequence[Piece], offset: int) -> Json | None:
        if self._options["logprobs"] is None:
            return None
        columns: Json = {"tokens": [], "text_offset": [], "token_logprobs": [], "top_logprobs": []}
        for piece in pieces:
            if ranked := piece.logprobs:
                row = ranked.token, offset, ranked.logprob, ranked.top
                for column, value in zip(columns.values(), row, strict=True):
                    column.append(value)
            offset += len(piece.text)
        return columns

    def _result(self, text: str, logprobs: Json | None, finish_reason: str | None) -> Json:
        choice = {"text": text, "index": 0, "logprobs": logprobs, "finish_reason": finish_reason}
        return self.reply.header | {"object": "text_completion", "choices": [choice]}

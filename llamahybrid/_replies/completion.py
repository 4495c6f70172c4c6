"""`create_completion`: a prompt from text, and results in OpenAI's shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from llamahybrid._engine.images import Prompt
from llamahybrid._replies.logprobs import completion_logprobs
from llamahybrid._replies.reply import Reply
from llamahybrid._replies.request import LoadedModel, ReplyRequest
from llamahybrid._replies.text import Piece

Json = dict[str, Any]


def prompt_tokens(llm: LoadedModel, prompt: str | Sequence[int], suffix: str | None) -> list[int]:
    model = llm.weights
    if not isinstance(prompt, str | Sequence) or isinstance(prompt, bytes):
        raise TypeError(f"prompt must be a string or a list of tokens, not {type(prompt).__name__}")
    markers = model.token_prefix(), model.token_suffix(), model.token_middle()
    if suffix is not None and min(markers) < 0:
        if suffix:
            raise ValueError("suffix cannot be used: this model has no fill-in-the-middle tokens")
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
    if (model.add_bos_token() or not tokens) and (bos := model.token_bos()) >= 0:
        tokens = tokens if tokens[:1] == [bos] else [bos, *tokens]
    if model.token_sep() >= 0 or model.add_eos_token():
        tokens.append(model.token_sep() if model.token_sep() >= 0 else model.token_eos())
    if not tokens:
        raise ValueError("the prompt is empty, and this model has no token to begin with")
    return list(tokens)


class Completion:
    def __init__(
        self,
        model: LoadedModel,
        request: ReplyRequest,
        prompt: str | Sequence[int],
        suffix: str | None,
        *,
        echo: bool,
        is_chat: bool = False,
    ) -> None:
        self._model, self._request, self._prompt, self._echo = model, request, prompt, echo
        tokens, scored = prompt_tokens(model, prompt, suffix), echo and request.logprobs is not None
        self.reply = Reply(model, Prompt(tokens), request, is_chat=is_chat, scores_prompt=scored)

    def whole(self) -> Json:
        prompt, echo = self._prompt, self._echo
        pieces, echoed = list(self._pieces(streaming=False)), self.reply.scored_prompt()
        if echoed and echoed[0].token == self._model.weights.token_bos() and len(echoed) > 1:
            first = echoed[1].logprobs and dataclasses.replace(
                echoed[1].logprobs, logprob=None, top=None
            )
            echoed[:2] = [dataclasses.replace(echoed[1], logprobs=first)]
        text = "".join(piece.text for piece in pieces)
        if echo:
            spelled = (
                prompt
                if isinstance(prompt, str)
                else self._model.detokenize(prompt).decode(errors="ignore")
            )
            text = spelled + text
        logprobs = self._logprobs(echoed + pieces, 0 if echo else len(prompt))
        return self._result(text, logprobs, self.reply.finish_reason) | self.reply.totals

    def chunks(self) -> Generator[Json, None, None]:
        offset = len(self._prompt)
        for piece in self._pieces(streaming=True):
            if piece.text or piece.logprobs:
                yield self._result(piece.text, self._logprobs([piece], offset), None)
            offset += len(piece.text)
        yield (last := self._result("", None, self.reply.finish_reason))
        if self._request.include_usage:
            yield last | {"choices": []} | self.reply.totals

    def _pieces(self, *, streaming: bool) -> Iterator[Piece]:
        for number, piece in enumerate(self.reply.pieces(streaming=streaming)):
            opens_text = number == 0 and len(self._prompt) == 0
            yield (
                dataclasses.replace(piece, text=piece.text.removeprefix(" "))
                if opens_text
                else piece
            )

    def _logprobs(self, pieces: Sequence[Piece], offset: int) -> Json | None:
        return None if self._request.logprobs is None else completion_logprobs(pieces, offset)

    def _result(self, text: str, logprobs: Json | None, finish_reason: str | None) -> Json:
        choice = {"text": text, "index": 0, "logprobs": logprobs, "finish_reason": finish_reason}
        return self.reply.header | {"object": "text_completion", "choices": [choice]}

"""`create_chat_completion` through the model's own template: reasoning, tool calls, JSON schemas."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Generator, Iterator, Sequence

from llamahybrid._engine.images import Prompt
from llamahybrid._replies import image_parts
from llamahybrid._replies.chat_request import ChatRequest
from llamahybrid._replies.logprobs import chat_logprobs
from llamahybrid._replies.reply import Reply
from llamahybrid._replies.request import LoadedModel, ReplyRequest
from llamahybrid._replies.templates import ChatSession, Json
from llamahybrid._replies.text import Piece, StopStrings

# llama.cpp parses the whole reply each time. Waiting until it has grown by this share keeps the
# cost of a token constant; a stream's chunks then hold several tokens from about 8,000 characters.
PARSE_GROWTH = 1 / 2048


def _prompt(llm: LoadedModel, session: ChatSession, request: ChatRequest) -> Prompt:
    text = session.facts["prompt"]
    if request.images and llm.encoder:
        return llm.encoder.tokenize(*image_parts.in_order(text, request.images))
    return Prompt(llm.tokenize(text.encode(), add_bos=True, special=True))


def count_tokens(llm: LoadedModel, request: ChatRequest) -> int:
    return _prompt(llm, ChatSession(request.template, request.for_template), request).n_tokens


class Chat:
    def __init__(self, llm: LoadedModel, asked: ReplyRequest, request: ChatRequest) -> None:
        self._session = ChatSession(request.template, request.for_template)
        self._named, self._verbatim = request.names_tool, request.grammar is not None
        facts = self._session.facts
        prompt = _prompt(llm, self._session, request)
        stops = StopStrings(facts["stops"], asked.stop, self._session.is_in_answer)
        self._include_usage = asked.include_usage
        sampling = dataclasses.replace(asked.sampling, grammar=request.grammar)
        self.reply = Reply(
            llm,
            prompt,
            dataclasses.replace(asked, sampling=sampling),
            stops=stops,
            chat=self._session.handle,
            visible=() if self._verbatim else set(facts["visible_tokens"]),
            is_chat=True,
        )
        self._n_calls = 0

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        deltas, pieces = next(self._updates(streaming=False))
        for delta in deltas:
            for key, value in delta.items():
                message[key] = message[key] + value if key in message else value
        if "tool_calls" in message:  # parsed at one go, each call is whole
            calls = [
                {key: call[key] for key in ("id", "type", "function")}
                for call in message["tool_calls"]
            ]
            message |= {"content": message["content"] or None, "tool_calls": calls}
        choice = {
            "message": message,
            "logprobs": chat_logprobs(pieces),
            "finish_reason": self._finish_reason(),
        }
        return self._result("chat.completion", choice) | self.reply.totals

    def chunks(self) -> Generator[Json, None, None]:
        def chunk(
            delta: Json, pieces: Sequence[Piece] = (), finish_reason: str | None = None
        ) -> Json:
            choice = {
                "delta": delta,
                "logprobs": chat_logprobs(pieces),
                "finish_reason": finish_reason,
            }
            return self._result("chat.completion.chunk", choice)

        for number, (deltas, pieces) in enumerate(self._updates(streaming=True)):
            if number == 0:
                yield chunk({"role": "assistant"})
            for index, delta in enumerate(
                deltas or ([{"content": ""}] if chat_logprobs(pieces) else [])
            ):
                yield chunk(delta, () if index else pieces)
        yield (last := chunk({}, finish_reason=self._finish_reason()))
        if self._include_usage:
            yield last | {"choices": []} | self.reply.totals

    def _updates(self, *, streaming: bool) -> Iterator[tuple[list[Json], list[Piece]]]:
        unparsed: list[Piece] = []
        n_parsed = n_unparsed = 0
        for piece in self.reply.pieces(streaming=streaming):
            unparsed.append(piece)
            n_unparsed += len(piece.text)
            if streaming and n_unparsed > n_parsed * PARSE_GROWTH:
                yield self._parse(unparsed), unparsed
                unparsed, n_parsed, n_unparsed = [], n_parsed + n_unparsed, 0
        yield self._parse(unparsed, complete=True), unparsed

    def _parse(self, pieces: Sequence[Piece], *, complete: bool = False) -> list[Json]:
        if self._verbatim:
            text = "".join(piece.text for piece in pieces)
            return [{"content": text}] if text else []
        for piece in pieces:
            self._session.add(piece)
        changes = self._session.changes(complete=complete)
        return [delta for change in changes if (delta := self._delta(change))]

    def _delta(self, change: Json) -> Json:
        if change["call"] < 0:
            return {key: change[key] for key in ("reasoning_content", "content") if change[key]}
        call: Json = {"index": change["call"], "function": {"arguments": change["arguments"]}}
        if change["name"]:
            call["function"] = {"name": change["name"], **call["function"]}
        if change["call"] == self._n_calls:
            self._n_calls += 1
            call |= {"id": change["id"] or f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        delta: Json = {"tool_calls": [call]}
        return delta | {"function_call": call["function"]} if self._named else delta

    def _finish_reason(self) -> str:
        called = self._n_calls and self.reply.finish_reason == "stop"
        return "tool_calls" if called else self.reply.finish_reason

    def _result(self, kind: str, choice: Json) -> Json:
        header = self.reply.header
        return header | {
            "id": f"chat{header['id']}",
            "object": kind,
            "choices": [{"index": 0, **choice}],
        }

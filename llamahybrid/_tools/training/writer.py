"""Has the model write many texts at once, and records its states and its best logits."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from llamahybrid._drafting import states
from llamahybrid._engine.request import Client, Request
from llamahybrid._engine.runner import shared_prefix
from llamahybrid._engine.sequence import TokenSequence
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._llama import Llama
from llamahybrid._native import llama
from llamahybrid._tools.training import prompts
from llamahybrid._tools.training.work import Sample, Work

N_AT_ONCE, N_AT_ONCE_RECURRENT = 128, 16  # each recurrent sequence has a large state
LONGEST_TEXT, LONGEST_PROMPT, BATCH = (
    256,
    128,
    256,
)  # a batch has room for prompts beside a token of each text
SHORTEST_SAMPLE = 4
N_TOP, TEMPERATURE = 16, 0.7
SPARE_DISK = 2 << 30
HALF_MAX = float(np.finfo(np.float16).max)
Rows = tuple[npt.NDArray[Any], ...]  # the arrays of a Sample, from layer_inputs on


class Text(Client):
    def __init__(
        self, tokens: list[int], first_taught: int, layers: Sequence[int], rng: np.random.Generator
    ) -> None:
        self.tokens, self.first_taught, self._layers, self._rng = tokens, first_taught, layers, rng
        self.rows: list[Rows] = []  # by position

    def request(self, earlier: Text | None) -> Request:
        """The template's opening need not be read again: the earlier text has its rows."""
        if earlier:
            shared = shared_prefix(earlier.tokens[: len(earlier.rows)], self.tokens[:-1])
            self.rows = earlier.rows[:shared]
        prompt, n_left = np.array(self.tokens, np.intc), LONGEST_TEXT + 1 - len(self.tokens)
        (request := Request(prompt, n_left, self, reads_logits=len(self.rows))).is_patient = True
        return request

    def read(self, sequence: TokenSequence, positions: range) -> None:
        ctx = sequence.runner.ctx
        width = llama.llama_model_n_embd(llama.llama_get_model(ctx))
        for position in positions:
            row, logits = sequence.row(position), sequence.logits(position)
            final = np.ctypeslib.as_array(llama.llama_get_embeddings_ith(ctx, row), (width,))
            inputs = (
                states.of_last_batch(ctx, self._layers, row, 1)[0] if self._layers else final[:0]
            )
            top = np.argpartition(logits, -N_TOP)[-N_TOP:].astype(np.int32)
            top = top[np.argsort(-logits[top])]
            self.rows.append((_in_halves(inputs), _in_halves(final), top, logits[top]))

    def draw(self, sequence: TokenSequence) -> int:
        *_, top_tokens, top_logits = self.rows[-1]
        return int(top_tokens[np.argmax(top_logits / TEMPERATURE + self._rng.gumbel(size=N_TOP))])

    def add(self, token: int, sequence: TokenSequence) -> bool:
        self.tokens.append(token)
        vocab = llama.llama_model_get_vocab(llama.llama_get_model(sequence.runner.ctx))
        return not llama.llama_vocab_is_eog(vocab, token)

    def sample(self) -> Sample:
        columns = (np.stack(column) for column in zip(*self.rows, strict=True))
        return Sample(
            np.array(self.tokens[: len(self.rows)], np.int32),
            np.array(self.first_taught, np.int32),
            *columns,
        )


def _in_halves(values: npt.NDArray[np.float32]) -> npt.NDArray[np.float16]:
    return np.clip(values, -HALF_MAX, HALF_MAX).astype(np.float16)


class Writer(Llama):
    def __init__(self, model_path: str, layers: Sequence[int], **arguments: Any) -> None:
        facts = read_facts(model_path)
        self._layers = layers
        self._n_at_once = N_AT_ONCE_RECURRENT if facts.recurrent else N_AT_ONCE
        fixed: dict[str, Any] = {
            "n_ctx": self._n_at_once * LONGEST_TEXT,
            "n_parallel": self._n_at_once,
            "n_batch": BATCH,
            "n_ubatch": BATCH,
            "flash_attn": True,
            "moe_cache_profile": False,
        }
        super().__init__(
            model_path,
            **arguments | fixed,
            draft=None,
            embedding=True,
            pooling_type=llama.LLAMA_POOLING_TYPE_NONE,
        )
        states.ask_for(self.ctx, facts, layers)

    def _prepare_context(self, params: Any) -> None:
        params.n_seq_max, params.kv_unified = self._n_at_once, False

    def write(self, work: Work, asked: Iterator[prompts.Prompt], seconds: float) -> None:
        rng = np.random.default_rng(len(work.samples))
        texts: dict[Request, Text] = {}
        opening: Text | None = None  # the latest chat whose prompt has been read
        n_tokens = n_wanted = 0

        def finish(request: Request) -> None:
            self._engine.cancel(request)
            if len((text := texts.pop(request)).rows) >= text.first_taught + SHORTEST_SAMPLE:
                work.add(text.sample())
            work.save()

        def is_disk_full() -> bool:
            return bool(work.samples) and shutil.disk_usage(work.folder).free < SPARE_DISK

        try:
            for _ in work.steps("writing", seconds, is_disk_full):
                # A few more at a time, so that even a short run gets beyond its prompts.
                n_wanted = min(n_wanted + 4, self._n_at_once)
                while len(texts) < n_wanted:
                    text = Text(*self._begin(next(asked)), self._layers, rng)
                    texts[request := text.request(opening)] = text
                    self._engine.add(request)
                with self._engine.lock.hold():
                    n_tokens += sum(map(len, (drawn := self._engine.step()).values()))
                for request in drawn:
                    if request.n_drawn == 1 and texts[request].first_taught == request.n_prompt:
                        opening = texts[request]
                for request in [request for request in texts if request.has_ended]:
                    if request.error:
                        raise request.error
                    finish(request)
                work.status = f"{n_tokens:,} new tokens"
        finally:
            for request in list(texts):
                finish(request)
        if work.spent("writing") < seconds:
            work.note("The disk is nearly full, so the text so far must do.")
        if not work.samples:
            raise ValueError("the model has written nothing in that time: give it more --minutes")

    def _begin(self, prompt: prompts.Prompt) -> tuple[list[int], int]:
        """Its tokens, and the first position that the drafter learns from."""
        tokens = prompts.tokens_of(self, prompt)
        if isinstance(prompt, str):
            return tokens[:LONGEST_PROMPT], min(8, len(tokens))
        if len(tokens) > LONGEST_PROMPT:  # the template's opening and the end of the question stay
            tokens = tokens[:8] + tokens[8 - LONGEST_PROMPT :]
        return tokens, len(tokens)

"""Embeddings of texts of any length that the context holds.

llama.cpp pools only over the tokens that it computes at once. So no short text is split between two
batches, and a long one is read in parts, whose vectors are pooled here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from llamahybrid._engine.cancellation import check_cancellation
from llamahybrid._engine.engine import Engine
from llamahybrid._engine.runner import Floats, Runner
from llamahybrid._native import llama

Text = Sequence[int]


class Embedder:
    """It takes the whole context, so the engine's sequences must be empty."""

    def __init__(self, runner: Runner) -> None:
        self._runner, ctx = runner, runner.ctx
        self._pooling, self._memory = llama.llama_pooling_type(ctx), llama.llama_get_memory(ctx)
        self._batch_size: int = min(llama.llama_n_ubatch(ctx), runner.n_ctx)
        reads_in_parts = self._memory and llama.llama_get_causal_attn(ctx)
        self.longest_text = runner.n_ctx if reads_in_parts else self._batch_size
        gives_scores = self._pooling == llama.LLAMA_POOLING_TYPE_RANK
        # Where a model has no classifier, llama.cpp gives the later texts of a batch the first one's values.
        self._most_texts = 1 if gives_scores else llama.llama_n_seq_max(ctx)
        width = llama.llama_model_n_cls_out if gives_scores else llama.llama_model_n_embd_out
        self._width = width(llama.llama_get_model(ctx))

    def embed(self, texts: Sequence[Text]) -> list[Floats]:
        """For each text a vector or, without pooling, a row for each token. None may be empty."""
        results: list[Floats] = []
        try:
            for batch in self._batches(texts):
                self._clear()
                is_long = len(batch[0]) > self._batch_size
                results += [self._in_parts(batch[0])] if is_long else self._run(batch)
        finally:
            self._clear()
        return results

    def _clear(self) -> None:
        if self._memory:
            llama.llama_memory_clear(self._memory, self._runner.is_recurrent)

    def _batches(self, texts: Sequence[Text]) -> Iterator[list[Text]]:
        batch: list[Text] = []
        n_tokens = 0
        for text in texts:
            if batch and (
                n_tokens + len(text) > self._batch_size or len(batch) == self._most_texts
            ):
                yield batch
                batch, n_tokens = [], 0
            batch.append(text)
            n_tokens += len(text)
        if batch:
            yield batch

    def _in_parts(self, text: Text) -> Floats:
        parts = {
            at: text[at : at + self._batch_size] for at in range(0, len(text), self._batch_size)
        }
        vectors = [self._run([part], position)[0] for position, part in parts.items()]
        if self._pooling == llama.LLAMA_POOLING_TYPE_NONE:
            return np.concatenate(vectors)
        if self._pooling == llama.LLAMA_POOLING_TYPE_MEAN:
            return np.asarray(np.average(vectors, 0, list(map(len, parts.values()))), np.float32)
        return vectors[0 if self._pooling == llama.LLAMA_POOLING_TYPE_CLS else -1]

    def _run(self, texts: Sequence[Text], position: int = 0) -> list[Floats]:
        entries = [
            (token, number, at, True)
            for number, text in enumerate(texts)
            for at, token in enumerate(text, position)
        ]
        check_cancellation()
        self._runner.decode(entries)
        pooled = self._pooling != llama.LLAMA_POOLING_TYPE_NONE
        read = llama.llama_get_embeddings_seq if pooled else llama.llama_get_embeddings_ith
        rows = np.empty((len(texts if pooled else entries), self._width), np.float32)
        for number in range(len(rows)):
            if not (values := read(self._runner.ctx, number)):
                raise RuntimeError("this model gives no embeddings")
            rows[number] = np.ctypeslib.as_array(values, (self._width,))
        return list(rows) if pooled else np.split(rows, np.cumsum(list(map(len, texts)))[:-1])


def embed(
    engine: Engine,
    tokenize: Callable[[bytes], list[int]],
    texts: Mapping[str, str],
    *,
    truncate: bool,
) -> tuple[list[Floats], int]:
    """Their vectors or scores, and how many tokens they had. An error names a text by its key."""
    embedder = Embedder(runner := engine.runner)
    tokenized = []
    for name, text in texts.items():
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a string, not {type(text).__name__}")
        if not (tokens := tokenize(text.encode())):
            raise ValueError(f"{name} is empty, so it has no embedding")
        if len(tokens) > (longest := embedder.longest_text) and not truncate:
            raise ValueError(
                f"{name} has {len(tokens)} tokens, and the context holds {longest}: "
                "raise n_ctx, split the text, or call embed with truncate=True"
            )
        tokenized.append(runner.checked(tokens[:longest]).tolist())
    engine.empty_context()
    return embedder.embed(tokenized), sum(map(len, tokenized))


def normalized(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths, lengths, 1))

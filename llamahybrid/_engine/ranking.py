"""A cross-encoder's scores for a query and some documents, with the prompts that the server makes."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from llamahybrid._engine.embeddings import Embedder
from llamahybrid._engine.engine import Engine
from llamahybrid._formats.gguf_facts import ModelFacts
from llamahybrid._native import llama
from llamahybrid._native.model import Model
from llamahybrid._settings.limits import check_number

PLACES = re.compile(r"\{(query|document)\}")


def check_pooler(facts: ModelFacts) -> None:
    if facts.architecture == "bert" and "cls.weight" not in facts.tensors:
        raise ValueError(
            "this GGUF lacks BERT's pooler layer (cls.weight), so its scores would be wrong"
        )


def check_model(context: Any, facts: ModelFacts) -> None:
    """Without the right layers, llama.cpp gives a number all the same."""
    if not {"cls.weight", "cls.output.weight"} & facts.tensors.keys():
        raise ValueError("this model is not a reranker: its GGUF has no classifier")
    check_pooler(facts)
    if not context.params.embeddings or context.pooling_type() != llama.LLAMA_POOLING_TYPE_RANK:
        raise RuntimeError(
            "the model must be created with embedding=True, pooling_type=4 to rerank"
        )


class Pairs:
    def __init__(self, model: Model, as_text: Callable[[str], str]) -> None:
        """`as_text` keeps markers in a text from becoming special tokens."""
        self._model, self._as_text = model, as_text
        template = llama.llama_model_chat_template(model.model, b"rerank")
        self._template: str | None = template.decode() if template else None

    def tokens(self, query: str, document: str) -> list[int]:
        model, vocab = self._model, self._model.vocab
        if self._template:
            texts = {"query": self._as_text(query), "document": self._as_text(document)}
            prompt = PLACES.sub(lambda place: texts[place[1]], self._template)
            return model.tokenize(prompt.encode(), False, True)
        first, second = (model.tokenize(each.encode(), False, False) for each in (query, document))
        eos = model.token_eos() if model.token_eos() >= 0 else model.token_sep()
        start = [model.token_bos()] * llama.llama_vocab_get_add_bos(vocab)
        end = [eos] * llama.llama_vocab_get_add_eos(vocab)
        separator = [model.token_sep()] * llama.llama_vocab_get_add_sep(vocab)
        return [*start, *first, *end, *separator, *second, *end]

    def within(self, query: str, document: str, longest: int) -> list[int]:
        """With as much of the document's start as fits."""
        fits, too_long = 0, len(document)
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            if len(self.tokens(query, document[:middle])) <= longest:
                fits = middle
            else:
                too_long = middle
        return self.tokens(query, document[:fits])


def rerank(
    engine: Engine,
    pairs: Pairs,
    query: str,
    documents: Sequence[str],
    *,
    top_n: int | None,
    truncate: bool,
) -> dict[str, Any]:
    """`results`, best first, and `usage`."""
    check_number("top_n", top_n, 1 << 31, whole=True)
    if isinstance(documents, str | bytes):
        raise TypeError("documents must be a list, not one text")
    named = {f"documents[{number}]": text for number, text in enumerate(documents)}
    for name, text in ({"query": query} | named).items():
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a string, not {type(text).__name__}")
    embedder, texts = Embedder(engine.runner), []
    for name, text in named.items():
        if len(tokens := pairs.tokens(query, text)) > (longest := embedder.longest_text):
            tokens = pairs.within(query, text, longest) if truncate else tokens
        if len(tokens) > longest:
            cure = "shorten the query" if truncate else "split the text, or give truncate=True"
            raise ValueError(
                f"the query and {name} have {len(tokens)} tokens, and the context holds {longest}: {cure}"
            )
        texts.append(engine.runner.checked(tokens).tolist())
    engine.empty_context()
    scores = [float(each[0]) for each in embedder.embed(texts)]
    order = sorted(range(len(scores)), key=lambda index: -scores[index])[:top_n]
    n_tokens = sum(map(len, texts))
    return {
        "results": [{"index": index, "relevance_score": scores[index]} for index in order],
        "usage": {"prompt_tokens": n_tokens, "total_tokens": n_tokens},
    }

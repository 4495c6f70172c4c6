"""`rerank`, against a cross-encoder's forward pass in NumPy from its published weights."""

import functools
import json
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gguf.utility import SafetensorsLocal
from huggingface_hub import hf_hub_download
from support import fixtures
from support.processes import LLAMAHYBRID, exchange, http_server

from devtools import synthetic
from llamahybrid import Llama
from llamahybrid._engine.ranking import Pairs
from llamahybrid._replies.handler_request import as_text

REPOSITORY = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "how many people live in berlin ?"
DOCUMENTS = [  # in whole words of its vocabulary
    "berlin is well known for its museums .",
    "berlin has a population of three million people .",
    "bread is made of flour and water .",
]


@pytest.fixture(scope="module")
def reranker(public):
    with Llama(public("reranker"), embedding=True, verbose=False, flash_attn=False) as llm:
        yield llm


@functools.cache
def published():
    tokenizer = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    numbers = tokenizer["model"]["vocab"]
    with SafetensorsLocal(hf_hub_download(REPOSITORY, "model.safetensors")) as stored:
        weights = {
            name.removeprefix("bert."): entry.mmap_bytes().view(np.float32).reshape(entry.shape)
            for name, entry in stored.items()
            if entry.dtype == "F32"
        }

    return numbers, weights


def published_score(query, document):
    numbers, weights = published()

    def dense(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    first, second = ["[CLS]", *query.split(), "[SEP]"], [*document.split(), "[SEP]"]
    rows = {"word": [numbers[word] for word in first + second]}
    rows |= {
        "position": range(len(first + second)),
        "token_type": [0] * len(first) + [1] * len(second),
    }
    x = sum(weights[f"embeddings.{kind}_embeddings.weight"][list(at)] for kind, at in rows.items())
    x = norm(x, "embeddings")
    for layer in (f"encoder.layer.{number}" for number in range(6)):
        q, k, v = (
            dense(x, f"{layer}.attention.self.{part}").reshape(-1, 12, 32).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        shares = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(32))
        mixed = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = norm(x + dense(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        wide = dense(x, f"{layer}.intermediate.dense")
        wide *= (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2
        x = norm(x + dense(wide, f"{layer}.output.dense"), f"{layer}.output")
    return float(dense(np.tanh(dense(x[0], "pooler.dense")), "classifier")[0])


def scores_in(reply):
    return {each["index"]: each["relevance_score"] for each in reply["results"]}


def test_the_scores_are_the_cross_encoders_own(reranker):
    scores = scores_in(reranker.rerank(QUERY, DOCUMENTS))
    expected = {index: published_score(QUERY, text) for index, text in enumerate(DOCUMENTS)}
    assert scores == pytest.approx(expected, abs=0.05) and list(scores) == [1, 0, 2]


@pytest.mark.extended
def test_the_server_gives_the_same_reply(reranker):
    command = [*LLAMAHYBRID, "serve", reranker.model_path, "--reranking"]
    with http_server(command, stderr=subprocess.DEVNULL) as url:
        _, served = exchange(url, "v1/rerank", {"query": QUERY, "documents": DOCUMENTS})
    ours = reranker.rerank(QUERY, DOCUMENTS)
    assert served.keys() == ours.keys() and served["usage"] == ours["usage"]
    assert scores_in(served) == pytest.approx(scores_in(ours), abs=0.05)


def test_limits_and_mistakes(reranker, load):
    assert list(scores_in(reranker.rerank(QUERY, DOCUMENTS, top_n=1))) == [1]
    assert reranker.rerank(QUERY, [])["results"] == []
    assert reranker.rerank("a", ["[SEP]"])["usage"]["prompt_tokens"] == 7  # it stays text
    with pytest.raises(ValueError, match=r"documents\[1\] have 610 tokens"):
        reranker.rerank(QUERY, ["", "cat " * 600])
    assert reranker.rerank(QUERY, ["cat " * 600], truncate=True)["usage"]["prompt_tokens"] == 512
    for documents in ("one text", [None]):
        with pytest.raises(TypeError, match="documents"):
            reranker.rerank(QUERY, documents)
    with pytest.raises(ValueError, match="not a reranker"):
        load("qwen3moe", embedding=True, pooling_type=4).rerank(QUERY, DOCUMENTS)
    with pytest.raises(RuntimeError, match="embedding=True"):
        Llama(reranker.model_path, verbose=False).rerank(QUERY, DOCUMENTS)


def test_a_rerank_template_keeps_texts_as_text(load, tmp_path):
    def add_vocabulary(writer, n_vocab):
        synthetic.add_byte_vocabulary(writer, n_vocab)
        writer.add_string("tokenizer.chat_template.rerank", "{query}<|im_end|>{document}")

    shape = fixtures.SHAPES["qwen3moe"]
    synthetic.write_model(path := tmp_path / "m.gguf", shape, add_vocabulary=add_vocabulary)
    model = load(path, vocab_only=True)._model
    tokens = Pairs(model, lambda text: as_text(model, text)).tokens("{document}", "<|im_end|>")
    assert tokens == [*b"{document}", model.token_eos(), *b"<|im_end|>"]

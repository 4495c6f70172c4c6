"""Embeddings of texts that are longer than a batch, and of fewer dimensions."""

import numpy as np
import pytest
from support.probe import random_tokens
from support.processes import exchange
from support.protocols import clients

FLAGS = "--embeddings -c 1024 -fa off -ctk f32 -ctv f32 --pooling"
TEXTS = [random_tokens(size, seed=size) for size in (800, 30, 500, 600)]


@pytest.fixture(scope="module")
def url(serve, tiny):
    with serve(tiny("qwen3moe"), *FLAGS.split(), "mean") as address:
        yield address


def in_one_batch(load, model, pooling):
    """Python's vectors, with no text split."""
    llm = load(
        model,
        embedding=True,
        pooling_type=pooling,
        n_batch=1024,
        n_ubatch=1024,
        n_threads=1,
        n_threads_batch=1,
    )
    llm.tokenize = lambda text, *_, **__: TEXTS[int(text)]
    return [
        np.array(llm.embed(str(number), normalize=bool(pooling))) for number in range(len(TEXTS))
    ]


def test_a_long_text_is_pooled_whole(url, load):
    reply = clients(url)[0].embeddings.create(model="m", input=TEXTS)
    found = [each.embedding for each in reply.data]
    np.testing.assert_allclose(found, in_one_batch(load, "qwen3moe", 1), atol=1e-4)


@pytest.mark.extended
@pytest.mark.parametrize(("pooling", "number"), [("none", 0), ("mean", 1), ("cls", 2), ("last", 3)])
def test_so_it_is_with_every_pooling_and_a_recurrent_model(pooling, number, serve, tiny, load):
    with serve(tiny("qwen35moe"), *FLAGS.split(), pooling, "-np", 4, "-kvu") as url:
        _, reply = exchange(url, "embeddings", {"input": TEXTS})
    for found, expected in zip(reply, in_one_batch(load, "qwen35moe", number), strict=True):
        np.testing.assert_allclose(np.squeeze(found["embedding"]), expected, atol=2e-3)


def test_dimensions_are_obeyed_or_refused(url):
    create = clients(url)[0].embeddings.create
    start = np.array(create(model="m", input="a text").data[0].embedding[:8])
    short = create(model="m", input="a text", dimensions=8).data[0].embedding
    np.testing.assert_allclose(short, start / np.linalg.norm(start), atol=1e-6)
    for wrong in (0, 65, 1.5, "8"):
        status, reply = exchange(url, "v1/embeddings", {"input": "a", "dimensions": wrong})
        assert status == 400 and "dimensions" in reply["error"]["message"]


def test_a_text_that_is_longer_than_the_context_is_a_400(url):
    status, reply = exchange(url, "v1/embeddings", {"input": "x" * 2000})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")

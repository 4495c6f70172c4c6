"""An embedding is of the whole text."""

import gguf
import numpy as np
import pytest
from support.probe import relative_error

from devtools.synthetic import add_byte_vocabulary, random_values
from llamahybrid import Llama
from llamahybrid._formats import tensor_data
from llamahybrid._formats.gguf_facts import read_facts

WIDTH, N_CTX = 32, 1024


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("bert") / "bert.gguf", np.random.default_rng(0)
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"]
    shapes = {f"blk.0.{name}.weight": (WIDTH, WIDTH) for name in matrices}
    shapes |= {"token_embd.weight": (320, WIDTH), "position_embd.weight": (N_CTX, WIDTH)}
    shapes |= {"cls.output.weight": (2, WIDTH)}
    for norm in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        shapes |= {f"{norm}.weight": (WIDTH,), f"{norm}.bias": (WIDTH,)}
    with tensor_data.writing(path, "bert") as writer:
        writer.add_block_count(1)
        writer.add_context_length(N_CTX)
        writer.add_embedding_length(WIDTH)
        writer.add_feed_forward_length(WIDTH)
        writer.add_head_count(1)
        writer.add_layer_norm_eps(1e-6)
        writer.add_causal_attention(False)
        writer.add_pooling_type(gguf.PoolingType.MEAN)
        writer.add_token_type_count(2)
        writer.add_classifier_output_labels(["yes", "no"])
        add_byte_vocabulary(writer, 320)
        for name, shape in shapes.items():
            writer.add_tensor(name, random_values(name, shape, rng))
    return path


@pytest.mark.parametrize("sizes", [{}, {"n_batch": 1024}, {"n_ctx": 0, "n_batch": 512}])
def test_the_whole_text_counts(sizes, bert):
    with Llama(bert, embedding=True, verbose=False, **sizes) as llm:
        (first, second), n_tokens = llm.embed(["x" * 801 + "y", "x" * 802], return_count=True)
        assert n_tokens == 2 * 802 and first != second
        with pytest.raises(ValueError, match="2000 tokens, and the context holds 1024"):
            llm.embed("x" * 2000)
        assert llm.embed("x" * 2000, truncate=True) == llm.embed("x" * 1024)


def test_an_encoder_says_that_it_cannot_generate(bert):
    with (
        Llama(bert, embedding=True, verbose=False) as llm,
        pytest.raises(RuntimeError, match="encoder"),
    ):
        llm("x")


@pytest.mark.parametrize("model", ["qwen3moe", "qwen35moe"])
def test_a_decoder_pools_over_the_whole_of_each_text(model, load):
    """They are longer than a batch, or would straddle two."""
    texts = ["ab cd" * 40, "x" * 20, "yz" * 10, "q"]
    at_once = load(model, embedding=True, n_ctx=256)
    rows = [np.array(at_once.embed(text)) for text in texts]
    pooled = {0: lambda r: r, 1: lambda r: r.mean(0), 2: lambda r: r[0], 3: lambda r: r[-1]}
    for pooling, pool in pooled.items():
        llm = load(
            model,
            embedding=True,
            pooling_type=pooling,
            n_ctx=256,
            n_batch=64,
            n_ubatch=32,
            n_parallel=4,
        )
        for found, expected in zip(llm.embed(texts), map(pool, rows), strict=True):
            assert np.shape(found) == expected.shape and relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("sizes", [{"n_ctx": 300}, {"n_ubatch": 101}])
def test_a_batch_may_have_any_size(sizes, load):
    first, second = (
        np.array(load("qwen3moe", embedding=True, pooling_type=1, **each).embed(["ab" * 70, "c"]))
        for each in ({}, sizes)
    )
    assert relative_error(first, second) < 1e-4


def test_a_recurrent_model_keeps_one_state_for_all_texts(load):
    assert load("qwen35moe", embedding=True).context_params.n_seq_max == 1


def test_a_decoder_takes_up_to_n_ctx(load):
    llm = load("qwen3moe", embedding=True, pooling_type=1, n_ctx=2048)
    vector, n_tokens = llm.embed("x" * 600, normalize=True, return_count=True)
    assert n_tokens == 600 and np.linalg.norm(vector) == pytest.approx(1)
    with pytest.raises(ValueError, match=r"input\[1\] has 2049 tokens, and the context holds 2048"):
        llm.create_embedding(["a", "x" * 2049])


def test_attention_in_both_directions_sees_the_whole_text(load):
    llm = load("qwen3moe", embedding=True, pooling_type=2, attention_type=1, n_ubatch=32)
    assert llm.embed("x" * 40 + "y") != llm.embed("x" * 41)


def test_the_hybrid_cache_gives_the_same_vectors(load, emulate):
    texts, settings = ["ab cd" * 120, "x"], {"embedding": True, "pooling_type": 1}
    expected = np.array(load("qwen3moe", **settings).embed(texts))
    emulate()
    found = load("qwen3moe", moe_cache_mib=0.7, **settings).embed(texts)
    assert relative_error(found, expected) < 1e-4


def test_an_empty_text_is_refused_and_the_model_stays_usable(load):
    llm = load("qwen3moe", embedding=True, pooling_type=1)
    expected = llm.embed(["a"])
    for wrong, place in [(["", "a"], r"input\[0\]"), (["a", ""], r"input\[1\]"), ("", "input")]:
        with pytest.raises(ValueError, match=f"{place} is empty"):
            llm.embed(wrong)
    with pytest.raises(TypeError, match="must be a string"):
        llm.embed([[1, 2]])
    assert llm.embed([]) == [] and llm.embed(["a"]) == expected


def test_a_reranker_gives_its_scores_and_nothing_else(bert):
    with Llama(bert, embedding=True, pooling_type=2, verbose=False) as llm:
        first_tokens = np.array(llm.embed(["one", "three"]))
    classifier = tensor_data.values(read_facts(bert).tensors["cls.output.weight"])
    with Llama(bert, embedding=True, pooling_type=4, verbose=False) as llm:
        for normalize in (False, True):
            scores = llm.embed(["one", "three"], normalize)
            assert np.shape(scores) == (2, 2)
            assert np.allclose(scores, first_tokens @ classifier.T, atol=1e-4)


def test_without_a_classifier_each_text_still_has_its_own_score(load):
    llm = load("qwen3moe", embedding=True, pooling_type=4)
    assert llm.embed(["one", "three"]) == [llm.embed("one"), llm.embed("three")]
    assert len(llm.embed("one")) == 1


def test_a_model_for_pooled_embeddings_says_why_it_cannot_generate(load):
    llm = load("qwen-bytes", embedding=True, pooling_type=1)
    for call in (
        lambda: llm.create_chat_completion([{"role": "user", "content": "Hi"}], stream=True),
        lambda: llm("x"),
        lambda: llm.generate([1]),
        llm.sample,
    ):
        with pytest.raises(ValueError, match="loaded for pooled embeddings"):
            call()
    assert load("qwen-bytes", embedding=True)("x", max_tokens=1)["choices"]

"""Saved states, and sharing one model."""

import concurrent.futures
import ctypes
import gzip
import itertools
import pickle
from unittest import mock

import numpy as np
import pytest
from support import SAMPLES
from support.probe import random_tokens
from support.scripted import GREEDY, NO_ENDING, Counter, text_of

from llamahybrid import LlamaDiskCache, LlamaRAMCache, llama_cpp

PLAIN = {"max_tokens": 16, **GREEDY, **NO_ENDING}
both_kinds = pytest.mark.parametrize("model", ["qwen3moe", "qwen35moe"])


@both_kinds
def test_a_pickled_state_continues_in_another_model(model, load):
    llm, other, prompt = load(model), load(model), random_tokens(200)
    expected = text_of(llm(prompt, **PLAIN))
    other.load_state(pickle.loads(pickle.dumps(llm.save_state())))
    counter = Counter(other)
    assert text_of(other(prompt, **PLAIN)) == expected
    assert counter.take() < 30


def test_the_sample_of_a_saved_state_opens(load):
    llm = load("qwen35moe")
    llm.load_state(pickle.loads(gzip.decompress((SAMPLES / "v1.state.pickle.gz").read_bytes())))
    assert llm._input_ids.tolist()[:3] == [1, 2, 3]
    assert llm.sample(temp=0) == next(load("qwen35moe").generate(llm._input_ids.tolist(), temp=0))


def test_another_models_state_is_refused(load):
    llm, other = load("qwen3moe"), load("qwen35moe")
    expected = text_of(llm("x", **PLAIN))
    other.eval([1, 2])
    with pytest.raises(RuntimeError, match="arch"):
        llm.load_state(other.save_state())
    assert text_of(llm("x", **PLAIN)) == expected


@both_kinds
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_cache_brings_a_conversation_back(model, on_disk, load, tmp_path):
    llm, prompt = load(model), random_tokens(200)
    llm.set_cache(LlamaDiskCache(str(tmp_path)) if on_disk else LlamaRAMCache())
    expected = text_of(llm(prompt, **PLAIN))
    llm(random_tokens(50, 1), **PLAIN)
    counter = Counter(llm)
    assert text_of(llm(prompt, **PLAIN)) == expected
    assert counter.take() < 30


@both_kinds
def test_eight_threads_get_their_own_answers(model, load):
    llm, prompts = load(model), [random_tokens(30, seed) for seed in range(8)] * 2
    expected = [text_of(llm(prompt, **PLAIN)) for prompt in prompts]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        answers = [
            pool.submit(lambda p, s: text_of(llm(p, stream=s, **PLAIN)), prompt, number % 3 > 0)
            for number, prompt in enumerate(prompts)
        ]
    assert [answer.result() for answer in answers] == expected


@both_kinds
def test_streams_may_interleave(model, load):
    llm, prompts = load(model), ["first", "second"]
    expected = [text_of(llm(prompt, seed=1, max_tokens=30, **NO_ENDING)) for prompt in prompts]
    streams = [llm(prompt, stream=True, seed=1, max_tokens=30, **NO_ENDING) for prompt in prompts]
    started = list(zip(*([next(stream) for stream in streams] for _ in range(4)), strict=True))
    assert [
        text_of([*start, *stream]) for start, stream in zip(started, streams, strict=True)
    ] == expected


def test_an_abandoned_stream_does_not_hold_other_threads(load):
    llm = load("qwen35moe")
    expected = text_of(llm("x", **PLAIN))
    next(abandoned := llm("other", stream=True, **PLAIN))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert text_of(pool.submit(llm, "x", **PLAIN).result(30)) == expected
    abandoned.close()


@both_kinds
def test_a_handler_may_put_embeddings_into_the_context_as_vision_handlers_do(model, load):
    def answer(llm, brightness):
        image, positions = (
            np.full((5, 64), brightness, np.float32).cumsum(1) % 1,
            np.arange(2, 7, dtype=np.intc),
        )
        llm.reset()
        llm._ctx.kv_cache_clear()
        llm.eval([1, 2])
        pointers = (
            image.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
            positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32)),
        )
        assert (
            llama_cpp.llama_decode(
                llm.ctx, llama_cpp.llama_batch(n_tokens=5, embd=pointers[0], pos=pointers[1])
            )
            == 0
        )
        llm.n_tokens = 7
        llm.eval([3] * 20)
        return llm(llm.input_ids[: llm.n_tokens].tolist(), stream=True, **PLAIN)

    llm = load(model)
    assert text_of(answer(llm, 0.1)) == text_of(answer(llm, 0.1)) != text_of(answer(llm, 0.37))
    start = [next(stream := answer(llm, 0.1))]
    llm("something else")
    assert text_of([*start, *stream]) == text_of(answer(llm, 0.1))
    # Its stand-ins for the image are ordinary tokens, and must not bring the image back.
    stand_ins = llm.input_ids[:27].tolist()
    llm("another text, which moves that one to the prompt cache")
    assert text_of(llm(stand_ins, **PLAIN)) == text_of(load(model)(stand_ins, **PLAIN))


def test_a_cache_of_states_does_not_change_what_a_seed_gives(load):
    def texts(cache):
        llm = load("qwen-bytes", seed=7)
        llm.set_cache(cache)
        return [
            text_of(llm(prompt, temperature=1.5, **NO_ENDING))
            for prompt in ["first " * 9, "second " * 9] * 4
        ]

    cached = texts(LlamaRAMCache())
    assert cached == texts(None) and len(set(cached)) == 8


def test_a_prompt_that_is_interrupted_leaves_the_cache_right(emulate, load):
    prompt, expected = random_tokens(300), load("qwen3moe")
    emulate(order="mixed")
    llm = load("qwen3moe", moe_cache_mib=0.7, n_batch=64)
    runner, progress, n_batches = llm._engine.runner, [], itertools.count(1)

    def interrupted(entries, check, decode=runner.decode):
        decode(entries, check)
        if next(n_batches) == 2:
            raise KeyboardInterrupt

    with mock.patch.object(runner, "decode", interrupted), pytest.raises(KeyboardInterrupt):
        llm(prompt, prompt_progress=lambda *counts: progress.append(counts))
    assert progress == [(0, 300), (64, 300)] and llm.n_tokens == 64
    assert text_of(llm(prompt[:200], **GREEDY)) == text_of(expected(prompt[:200], **GREEDY))

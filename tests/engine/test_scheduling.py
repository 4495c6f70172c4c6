"""Calls decode together, each with all that is its own, and none holds another up."""

import asyncio
import concurrent.futures
import functools
import gc
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
from support import drafters
from support.calls import ONE_THREAD
from support.drafters import knowing
from support.probe import EXACT, random_tokens
from support.scripted import GREEDY, NO_ENDING, Counter, text_of

from llamahybrid import DraftConfig, Llama, LlamaGrammar, LlamaRAMCache, llama_cpp

PLAIN = {**GREEDY, **NO_ENDING}
PROMPTS = [random_tokens(20 + 9 * number, number) for number in range(4)]
FIXED = {"adaptive": False, "mtp_min_output_tokens": None}
both_kinds = pytest.mark.parametrize("model", ["qwen3moe", "qwen35moe"])


@pytest.fixture
def load(load):
    return functools.partial(load, **ONE_THREAD)


def together(llm, calls):
    """Each is a prompt and its options. All have arrived before the first step."""

    async def reply(prompt, options):
        result = await llm.acreate_completion(prompt, **options)
        return text_of([each async for each in result] if options.get("stream") else result)

    async def main():
        return await asyncio.gather(*(reply(*call) for call in calls), return_exceptions=True)

    def step(usual=llm._engine.step):
        if len(llm._engine.scheduler.waiting) == len(calls):
            all_are_there.set()
        return all_are_there.is_set() and usual()

    all_are_there = threading.Event()
    with mock.patch.object(llm._engine, "step", step):
        return asyncio.run(main())


def started(llm, prompt, **options):
    """A reply that runs on another thread, once it has its first token."""
    has_begun = threading.Event()
    criteria = {"stopping_criteria": lambda *_: has_begun.set()}
    pool = concurrent.futures.ThreadPoolExecutor(1)
    reply = pool.submit(llm, prompt, **criteria, **PLAIN, **options)
    pool.shutdown(wait=False)
    assert has_begun.wait(60)
    return reply


@pytest.mark.parametrize("model", ["qwen3moe", "mtp"])
def test_each_call_has_its_own_stream_sampler_grammar_and_drafts(model, load):
    llm = load(model, n_parallel=4)
    llm(PROMPTS[3], max_tokens=40, draft=None, **PLAIN)
    half_right = knowing(llm._input_ids.tolist(), lambda at: at * at % 7 < 4)
    options = [
        {"seed": 1, "temperature": 1.5, "stream": True, "draft": DraftConfig(**FIXED)},
        {"seed": 2, "grammar": LlamaGrammar.from_string("root ::= [a-f]+"), "draft": None},
        {"seed": 3, "repeat_penalty": 1.5, "stream": True, "draft": DraftConfig("ngram", **FIXED)},
        {"draft": DraftConfig(half_right, n_max=3, **FIXED), **GREEDY},
    ]
    calls = [
        (p, {"max_tokens": 40, **NO_ENDING, **o}) for p, o in zip(PROMPTS, options, strict=True)
    ]
    alone = [text_of(llm(prompt, **each | {"draft": None})) for prompt, each in calls]
    llm.reset()
    counter = Counter(llm)
    assert together(llm, calls) == alone
    assert llm.draft_stats().accepted > 5 and max(map(len, counter.sequences)) > 1
    assert model == "mtp" or len(counter.batches) < 80


@pytest.mark.parametrize("kind", ["mtp", "eagle3", "dflash", "model"])
def test_a_drafter_drafts_the_same_for_each_of_a_batch_as_for_it_alone(kind, load, tmp_path):
    makers = {"eagle3": drafters.eagle3, "dflash": drafters.dflash, "model": drafters.dense}
    source = makers[kind](tmp_path / "drafter.gguf") if kind in makers else kind
    llm = load("mtp", n_parallel=4, draft=DraftConfig(source, n_max=3, **FIXED))
    speculator, seen = llm._drafters.speculator, []
    propose = speculator.propose

    def noting(requests, longest):
        drafts = propose(requests, longest)
        seen.extend((r.tokens.tobytes(), *d) for r, d in zip(requests, drafts, strict=True))
        return drafts

    speculator.propose = noting
    texts = list(map(text_of, llm.create_completions(PROMPTS, max_tokens=16, **PLAIN)))
    in_batch = sorted(seen)
    seen.clear()
    llm.reset()
    assert texts == [text_of(llm(prompt, max_tokens=16, **PLAIN)) for prompt in PROMPTS]
    assert in_batch == sorted(seen) and llm.draft_stats().drafted > 100


def test_a_fault_ends_only_its_own_call(load):
    llm = load("qwen3moe")

    def failing(tokens, scores):
        return scores if len(tokens) < 25 else 1 / 0

    faults = [
        {"logits_processor": [failing]},
        {"draft": DraftConfig(lambda _: [][0], **FIXED)},
        {"stopping_criteria": lambda *_: llm("x")},
        {},
    ]
    *errors, text = together(llm, [(PROMPTS[0], {**PLAIN, **each}) for each in faults])
    assert list(map(type, errors)) == [ZeroDivisionError, IndexError, RuntimeError]
    assert "callback" in str(errors[2]) and text == text_of(llm(PROMPTS[0], **PLAIN))


@pytest.mark.parametrize(
    ("model", "n_parallel"), [("qwen3moe", None), ("qwen3moe", 1), ("qwen35moe", None)]
)
def test_a_short_call_passes_a_long_one(model, n_parallel, load):
    llm = load(model, n_parallel=n_parallel)
    expected = [text_of(llm(PROMPTS[at], max_tokens=n, **PLAIN)) for at, n in enumerate((400, 4))]
    counter, long = Counter(llm), started(llm, PROMPTS[0], max_tokens=400)
    short = llm(PROMPTS[1], max_tokens=4, **PLAIN)
    assert not long.done()
    assert [text_of(long.result()), text_of(short)] == expected
    assert counter.take() < 400 + 4 + 20  # nothing was read twice


@both_kinds
def test_a_long_prompt_is_read_in_pieces_between_the_others_tokens(model, load):
    llm, prompt = load(model, n_ctx=2048, n_parallel=2), random_tokens(1000, 9)
    expected = text_of(llm(prompt, **PLAIN))
    llm.reset()
    running, counter = started(llm, PROMPTS[0], max_tokens=600), Counter(llm)
    assert text_of(llm(prompt, **PLAIN)) == expected and not running.done()
    pieces = [at for at, size in enumerate(counter.batches) if size > 16]
    assert len(pieces) >= 8 and max(counter.batches) <= 129
    assert sum(0 in each for each in counter.sequences[pieces[0] : pieces[-1] + 1]) >= 7
    running.result()


@both_kinds
def test_streams_that_nobody_reads_hold_nobody_up_and_go_on_later(model, load):
    llm = load(model, n_ctx=256, n_parallel=2)
    options, prompts = {"max_tokens": 60, **PLAIN}, [random_tokens(150, seed) for seed in range(4)]
    expected = [text_of(llm(prompt, **options)) for prompt in prompts]
    streams = [llm(prompt, stream=True, **options) for prompt in prompts[1:]]
    starts = [next(stream) for stream in streams]
    assert text_of(llm(prompts[0], **options)) == expected[0]
    assert [text_of([a, *b]) for a, b in zip(starts, streams, strict=True)] == expected[1:]


def test_a_stream_gives_what_it_has_while_another_call_has_the_model(load):
    llm = load("qwen3moe", draft=DraftConfig(lambda _: [97] * 3, n_max=3, **FIXED))
    stream = llm([1], stream=True, logit_bias={97: 100})
    assert text_of([next(stream), next(stream)]) == "aa"
    with llm._engine.lock.hold(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert text_of([pool.submit(next, stream).result(30) for _ in range(3)]) == "aaa"


def test_chats_through_a_chat_format_decode_together(load):
    counter = Counter(llm := load("qwen3moe", chat_format="llama-2"))
    running = threading.Thread(
        target=llm.create_chat_completion,
        args=([{"role": "user", "content": "a"}],),
        kwargs={"max_tokens": 600, **PLAIN},
    )
    running.start()
    while not counter.batches:
        running.join(0.001)
    reply = llm.create_chat_completion([{"role": "user", "content": "b"}], max_tokens=9, **PLAIN)
    assert running.is_alive() and reply["timings"]["predicted_n"] == 8
    running.join()


@pytest.mark.parametrize(
    ("model", "n_parallel"), [("qwen3moe", None), ("qwen35moe", 1), ("qwen35moe", 2)]
)
def test_token_level_calls_have_a_sequence_of_their_own(model, n_parallel, load):
    llm = load(model, n_parallel=n_parallel)

    def by_hand(between=lambda: None):
        llm.reset()
        between()
        llm.eval(PROMPTS[0])
        for _ in range(4):
            between()
            llm.eval([llm.sample(temp=0)])
        for _, token in zip(range(4), llm.generate([5], temp=0, reset=False), strict=False):
            between()
            assert np.argmax(llm.eval_logits[0]) == token
        return llm._input_ids.tolist(), llm.save_state().n_tokens

    expected, text = by_hand(), text_of(llm(PROMPTS[1], max_tokens=60, **PLAIN))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert by_hand(lambda: pool.submit(llm, PROMPTS[2], max_tokens=2).result()) == expected
    assert by_hand(lambda: asyncio.run(llm.acreate_completion([3], max_tokens=2))) == expected
    chunks, stream = [], llm(PROMPTS[1], max_tokens=60, stream=True, **PLAIN)
    assert by_hand(lambda: chunks.append(next(stream))) == expected
    assert text_of([*chunks, *stream]) == text


@both_kinds
def test_a_state_is_that_of_the_latest_call_on_whichever_thread(model, load):
    llm, other = load(model, n_parallel=2), load(model, n_parallel=1)
    llm.reset()
    next(paused := llm(PROMPTS[0], stream=True, max_tokens=100, **PLAIN))
    llm.reset()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        expected = text_of(pool.submit(llm, PROMPTS[1], **PLAIN).result())
    other.load_state(llm.save_state())
    assert other._input_ids.tolist()[: len(PROMPTS[1])] == PROMPTS[1]
    assert text_of(other(PROMPTS[1], **PLAIN)) == expected
    paused.close()


@both_kinds
def test_a_cache_of_states_and_a_cleared_memory_spoil_no_running_call(model, load):
    llm = load(model, n_parallel=4)
    expected = [text_of(llm(prompt, max_tokens=30, **PLAIN)) for prompt in PROMPTS]
    llm.set_cache(LlamaRAMCache())
    calls = [(prompt, {"max_tokens": 30, **PLAIN}) for prompt in PROMPTS]
    assert together(llm, calls) == together(llm, calls) == expected
    start = next(stream := llm(PROMPTS[0], max_tokens=30, stream=True, **PLAIN))
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(llm.ctx), True)
    assert text_of([start, *stream]) == expected[0]


def test_closing_ends_the_calls_that_run_and_those_that_wait(load):
    llm = load("qwen3moe", n_ctx=8192)
    running = [started(llm, prompt, max_tokens=2000) for prompt in PROMPTS]
    llm.close()
    assert all("has been closed" in str(each.exception(60)) for each in running)


def test_a_model_is_freed_with_its_last_reference_also_after_a_stream_was_left(tiny):
    gc.disable()
    try:
        llm = Llama(tiny("mtp"), verbose=False, **EXACT)
        next(llm("a", stream=True, **NO_ENDING))
        next(llm.generate([1]))
        reference = weakref.ref(llm)
        del llm
        assert reference() is None
    finally:
        gc.enable()


def test_the_plan_says_what_another_call_at_once_would_take(load):
    assert "each more (n_parallel) takes 1 MiB" in str(load("mtp").plan)
    assert "calls at once" not in str(load("qwen3moe").plan)

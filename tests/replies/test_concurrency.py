"""Batch calls and awaited calls."""

import asyncio
import contextlib
import threading

import pytest
from support.probe import random_tokens
from support.scripted import GREEDY, NO_ENDING, Counter, message_of, text_of

PREFIX = random_tokens(40, 99)
PROMPTS = [random_tokens(3 + 7 * number % 50, number) for number in range(11)]
HELLO = [{"role": "user", "content": "Hello"}]


def essence(reply):
    return reply["choices"], reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]


@pytest.mark.parametrize("prefix", [[], PREFIX], ids=["apart", "shared-prefix"])
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen3moe", {}),
        ("gpt-oss", {"n_parallel": 3, "n_batch": 16}),
        ("gpt-oss", {"n_parallel": 4, "swa_full": False}),
        ("qwen35moe", {"n_parallel": 4}),
        ("mtp", {"n_parallel": 4}),
        ("mtp", {"n_parallel": 4, "moe_cache_mib": 0.7, "moe_ram_mib": 0.5}),
    ],
)
def test_a_batch_says_what_a_loop_says(model, settings, prefix, load, emulate):
    if "moe_cache_mib" in settings:
        emulate()
    llm, prompts = load(model, **settings), [prefix + prompt for prompt in PROMPTS]
    options = {"max_tokens": 20, "seed": 5, "stop": ["w1"], "repeat_penalty": 1.3}
    counter, together = Counter(llm), llm.create_completions(prompts, **options)
    n_tokens = sum(reply["usage"]["completion_tokens"] for reply in together)
    assert len(counter.batches) < n_tokens / 2 + 20
    assert max(map(len, counter.sequences)) == settings.get("n_parallel", len(PROMPTS))
    llm.reset()
    assert list(map(essence, together)) == [essence(llm(each, **options)) for each in prompts]
    assert {reply["choices"][0]["finish_reason"] for reply in together} == {"stop", "length"}
    assert together[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prefix)


@pytest.mark.parametrize("model", ["qwen3moe", "qwen35moe"])
def test_replies_that_outgrow_the_context_together_take_turns(model, load):
    llm = load(model, n_ctx=512, n_parallel=4, n_threads=1)
    options = {"max_tokens": 200, **GREEDY, **NO_ENDING}
    together = llm.create_completions(PROMPTS[:3], **options)
    assert list(map(text_of, together)) == [text_of(llm(each, **options)) for each in PROMPTS[:3]]


def test_a_batch_of_chats_takes_grammars_and_logprobs(load):
    counter = Counter(llm := load("qwen-bytes", n_parallel=4))
    chats = [[{"role": "user", "content": word}] for word in ("a", "bc", "def")]
    schema = {"type": "json_object", "schema": {"enum": ["yes", "no", "perhaps"]}}
    options = {"response_format": schema, "reasoning_effort": "none", "logprobs": True, **GREEDY}
    together = llm.create_chat_completions(chats, max_tokens=40, **options)
    alone = [llm.create_chat_completion(each, max_tokens=40, **options) for each in chats]
    assert max(map(len, counter.sequences)) == 3
    assert list(map(message_of, together)) == list(map(message_of, alone))
    for replies in zip(together, alone, strict=True):
        first, second = (
            [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
            for reply in replies
        )
        assert first == pytest.approx(second, abs=1e-3)


def test_mistakes_in_a_batch_leave_the_model_usable(load):
    llm = load("qwen3moe")
    expected = text_of(llm(PREFIX, **GREEDY))

    def failing(tokens, scores):
        return scores if len(tokens) < 12 else 1 / 0

    for error, prompts, options in [
        (TypeError, "one text", {}),
        (TypeError, PROMPTS, {"max_tokns": 3}),
        (ValueError, PROMPTS, {"stream": True}),
        (ValueError, [[1], [1] * 2000], {}),
        (ValueError, [[1], [10**6]], {}),
        (ZeroDivisionError, PROMPTS, {"logits_processor": [failing]}),
    ]:
        with pytest.raises(error):
            llm.create_completions(prompts, **options)
    assert llm.create_completions([]) == []
    assert list(map(text_of, llm.create_completions([PREFIX] * 2, **GREEDY))) == [expected] * 2


def test_a_batch_that_must_be_a_loop_says_why(load):
    with pytest.warns(RuntimeWarning, match="one by one.*n_parallel"):
        assert len(load("qwen35moe").create_completions(["a", "b"])) == 2
    with pytest.warns(RuntimeWarning, match="one by one.*own chat template"):
        load("qwen3moe", chat_format="llama-2").create_chat_completions([HELLO] * 2, max_tokens=1)


def test_awaited_replies_are_the_same(load):
    llm, options = load("qwen-bytes"), {"max_tokens": 30, **GREEDY, **NO_ENDING}
    expected = (
        message_of(llm.create_chat_completion(HELLO, **options)),
        text_of(llm("a", **options)),
    )

    async def streamed():
        return [part async for part in await llm.acreate_completion("a", stream=True, **options)]

    async def main():
        with pytest.raises(ValueError, match="exceed context"):
            await llm.acreate_completion([1] * 2000, stream=True)
        return await asyncio.gather(
            streamed(), llm.acreate_chat_completion(HELLO, **options), streamed()
        )

    first, chat, second = asyncio.run(main())
    assert (message_of(chat), text_of(first)) == expected and text_of(second) == expected[1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chat_format", [None, "llama-2"])
def test_cancelling_stops_the_model_within_a_token(chat_format, stream, load):
    llm = load("qwen3moe", chat_format=chat_format, moe_ram_mib=1)
    reached, resume, drawn = threading.Event(), threading.Event(), []

    def pausing(_, scores):
        drawn.append(None)
        if len(drawn) == 5:
            reached.set()
            assert resume.wait(60)
        return scores

    async def reply():
        options = {"logits_processor": [pausing], "stream": stream, **NO_ENDING}
        result = await llm.acreate_chat_completion(HELLO, **options)
        return [part async for part in result] if stream else result

    async def main():
        running = asyncio.create_task(reply())
        await asyncio.to_thread(reached.wait, 60)
        waiting = asyncio.create_task(reply())
        await asyncio.sleep(0.01)
        assert llm.cache_stats().disk_reads > 0 and llm.draft_stats().steps == 0  # during a reply
        for task in (waiting, running):
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        resume.set()
        return await llm.acreate_completion("a", max_tokens=2, **NO_ENDING)

    assert asyncio.run(main())["usage"]["completion_tokens"] == 2
    llm.close()  # which waits for whatever still runs
    assert len(drawn) == 5


def test_leaving_a_stream_stops_the_model_and_frees_it(load):
    counter = Counter(llm := load("qwen3moe"))

    async def main():
        chunks = await llm.acreate_completion(
            [1], max_tokens=500, stream=True, logit_bias={97: 100}
        )
        async with contextlib.aclosing(chunks):
            async for _ in chunks:
                break
        await asyncio.sleep(0.05)
        await llm.acreate_completion([2], max_tokens=1)

    asyncio.run(main())
    assert counter.take() == 2

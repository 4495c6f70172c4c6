"""Programs and handlers that run the model token by token."""

import time

import pytest
from llamahybrid.llama_chat_format import _convert_completion_to_chat


@pytest.mark.parametrize(
    "draw",
    [lambda llm: llm.sample(temp=100), lambda llm: next(llm.generate([1], temp=100))],
    ids=["sample", "generate"],
)
def test_a_seed_gives_one_random_sequence_which_a_state_resumes(draw, load):
    def draws(llm):
        return [draw(llm) for _ in range(20)]

    llm, twin = load("qwen3moe", seed=5), load("qwen3moe", seed=5)
    llm.eval([1])
    twin.eval([1])
    assert len(set(first := draws(llm))) > 10 and draws(twin) == first
    state, later = llm.save_state(), draws(llm)
    llm.load_state(state)
    assert draws(llm) == later != first


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("starts_afresh", [True, False])
def test_what_a_handler_reads_itself_is_not_reported_as_cached(starts_afresh, stream, load):
    prompt = list(range(1, 41))

    def handler(*, llama, stream, **_):
        if starts_afresh:  # as MTMDChatHandler does
            llama.reset()
        llama.eval(prompt[llama.n_tokens :])
        time.sleep(0.05)
        return _convert_completion_to_chat(llama(prompt, max_tokens=1, stream=stream), stream)

    llm = load("qwen3moe", chat_handler=handler)
    llm.eval(prompt[:30])
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    result = llm.create_chat_completion([{"role": "user", "content": "Hi"}], **options)
    reply, cached = list(result)[-1] if stream else result, 0 if starts_afresh else 30
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
    timings = reply["timings"]
    assert (timings["cache_n"], timings["prompt_n"]) == (cached, 40 - cached)
    assert timings["prompt_ms"] >= 50

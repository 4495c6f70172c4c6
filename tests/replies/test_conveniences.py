"""What Python adds to llama-cpp-python's calls: its own types, thinking limits and totals."""

import json
import typing

import pydantic
import pytest
from support import fixtures
from support.processes import run_python
from support.scripted import GREEDY, NO_ENDING, message_of, saying

from llamahybrid import CacheStats, DraftStats, Plan
from llamahybrid._replies import python_types

HELLO = [{"role": "user", "content": "Hello"}]
SHORT_JSON = {"reasoning_effort": "none", "max_completion_tokens": 400, "seed": 1}


class Part(pydantic.BaseModel):
    size: typing.Literal["small", "large"]


class Verdict(pydantic.BaseModel):
    """What was found."""

    stars: int = pydantic.Field(ge=1, le=5)
    parts: list[Part] = pydantic.Field(max_length=2)


def weather(city: typing.Literal["Rome", "Oslo"], *, in_celsius: bool = True):
    """Says whether it rains.

    It knows two cities.
    """


def test_a_pydantic_model_shapes_the_reply(load):
    reply = load("qwen-bytes").create_chat_completion(HELLO, response_format=Verdict, **SHORT_JSON)
    assert 1 <= Verdict.model_validate_json(message_of(reply)["content"]).stars <= 5


@pytest.mark.parametrize("chosen", [weather, Verdict])
def test_functions_and_models_are_tools(chosen, load):
    llm = load("qwen-bytes", n_ctx=4096)
    tools = [weather, Verdict]
    reply = llm.create_chat_completion(HELLO, tools=tools, tool_choice=chosen, **SHORT_JSON)
    (call,) = message_of(reply)["tool_calls"]
    assert call["function"]["name"] == chosen.__name__
    pydantic.TypeAdapter(chosen).validate_python(json.loads(call["function"]["arguments"]))
    prompt = llm.detokenize(llm.input_ids[: llm.n_tokens].tolist()).decode(errors="replace")
    assert r"rains.\n\nIt knows two cities." in prompt and "What was found." in prompt


def test_what_cannot_be_a_tool_is_named():
    def by_place(city: str, /): ...

    def opaque(counter: pytest.Item): ...

    for wrong, said in [
        (lambda a: a, "needs a name"),
        (by_place, "by name"),
        (opaque, "no schema"),
    ]:
        with pytest.raises(TypeError, match=said):
            python_types.tool(wrong)


def test_a_thinking_budget_ends_the_reasoning(load):
    llm = load("qwen-bytes")
    for budget, thought in [(0, ""), (5, "aaaa")]:  # the template's newline counts
        options = {"thinking_budget_tokens": budget, "logit_bias": {97: 100}, "max_tokens": 12}
        message = message_of(llm.create_chat_completion(HELLO, **options))
        assert message.get("reasoning_content", "") == thought and "aaa" in message["content"]


def test_reasoning_effort_reaches_the_template(load, tmp_path):
    llm = load("qwen-bytes")
    message = message_of(
        llm.create_chat_completion(HELLO, reasoning_effort="none", **saying(llm, "Hi"))
    )
    assert message["content"] == "Hi" and "reasoning_content" not in message
    llm = load(fixtures.write_with_template(tmp_path / "m.gguf", "openai-gpt-oss-120b"))
    llm.create_chat_completion(HELLO, reasoning_effort="high", max_tokens=1)
    assert b"Reasoning: high" in llm.detokenize(llm.input_ids[: llm.n_tokens].tolist())


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {"reasoning_effort": "hihg"}),
        ({}, {"thinking_budget_tokens": -2}),
        ({}, {"max_completion_tokens": 3, "max_tokens": 4}),
        ({"chat_format": "llama-2"}, {"thinking_budget_tokens": 0}),
    ],
)
def test_a_wrong_limit_is_named(settings, options, load):
    with pytest.raises(ValueError, match=next(iter(options))):
        load("qwen-bytes", **settings).create_chat_completion(HELLO, **options)


@pytest.mark.parametrize("chat_format", [None, "llama-2"])
def test_replies_report_what_was_reused_and_their_timings(chat_format, load):
    llm = load("qwen3moe", chat_format=chat_format)
    options = {"max_completion_tokens": 6, **GREEDY, **NO_ENDING}
    first = llm.create_chat_completion(HELLO, **options)
    *_, again = llm.create_chat_completion(
        HELLO, stream=True, stream_options={"include_usage": True}, **options
    )
    n_prompt = first["usage"]["prompt_tokens"]
    for reply, n_cached in [(first, 0), (again, n_prompt - 1)]:
        timings = reply["timings"]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == n_cached
        assert (timings["cache_n"], timings["prompt_n"]) == (n_cached, n_prompt - n_cached)
        assert timings["predicted_per_second"] == pytest.approx(5000 / timings["predicted_ms"])


def test_the_stats_can_be_imported_and_print_in_one_line(load, emulate):
    assert (str(load("qwen3moe").cache_stats()), str(load("mtp").draft_stats())) == (
        "no cache",
        "no drafts",
    )
    emulate()
    llm = load("mtp", moe_cache_mib=1, moe_ram_mib=1)
    llm("a", max_tokens=40, **NO_ENDING)
    cache, drafts = llm.cache_stats(), llm.draft_stats()
    assert (type(cache), type(drafts), type(llm.plan)) == (CacheStats, DraftStats, Plan)
    assert f"{cache.hit_rate:.0%} hits" in str(cache) and "from disk" in str(cache)
    assert f"of {drafts.drafted} drafted" in str(drafts) and "\n" not in f"{cache}{drafts}"


@pytest.mark.parametrize(
    ("verbose", "lines"),
    [("", range(5, 20)), ("verbose=False", [0]), ("verbose=True", range(100, 9999))],
)
def test_a_load_prints_the_plan(verbose, lines, tiny):
    code = f"import sys, llamahybrid; llamahybrid.Llama(sys.argv[1], {verbose})('a', max_tokens=1)"
    said = run_python(code, tiny("qwen3moe"), errors="replace").stderr
    assert len(said.splitlines()) in lines and ("placement " in said) == bool(said)


def test_the_recommended_sampling_is_there_to_ask_for(load, tmp_path):
    llm = load(fixtures.write_named(tmp_path / "m.gguf", "m", temp=0.6, top_k=1))
    assert llm.recommended_sampling == {"temperature": 0.6, "top_k": 1}
    texts = [
        llm("a", seed=1, **options)["choices"] for options in (llm.recommended_sampling, GREEDY, {})
    ]
    assert texts[0] == texts[1] != texts[2]

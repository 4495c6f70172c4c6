"""Completions: results, sampling, callbacks and errors."""

import itertools
import math

import numpy as np
import pytest
from llamahybrid.llama_speculative import LlamaPromptLookupDecoding
from support import fixtures
from support.probe import random_tokens
from support.processes import run_python
from support.scripted import GREEDY, NO_ENDING, saying, text_of

from llamahybrid import LlamaGrammar, LogitsProcessorList, StoppingCriteriaList

PLAIN = {"max_tokens": 24, **GREEDY, **NO_ENDING}


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_may_span_tokens(stream, load):
    llm = load("qwen3moe")
    assert (
        text_of(llm("x", stream=stream, stop=["STOP", "é!"], **saying(llm, "a ST café! STOP")))
        == "a ST caf"
    )


def test_finish_reasons_and_usage(load):
    llm = load("qwen3moe", n_ctx=256)
    ended, cut = llm("abc", **saying(llm, "12")), llm("x" * 250, **PLAIN)
    assert (ended["choices"][0]["finish_reason"], ended["usage"]["completion_tokens"]) == (
        "stop",
        2,
    )
    assert (cut["choices"][0]["finish_reason"], cut["usage"]["total_tokens"]) == ("length", 256)


def test_a_stream_ends_with_usage_when_asked(load):
    llm = load("qwen3moe")
    *_, plain = llm("xyz", stream=True, **PLAIN)
    *_, last = llm("xyz", stream=True, stream_options={"include_usage": True}, **PLAIN)
    assert "usage" not in plain
    assert (last["choices"], last["usage"]) == ([], llm("xyz", **PLAIN)["usage"])


def test_logprobs_are_those_of_the_scores_and_need_no_room_for_them(load):
    llm = load("qwen35moe", logits_all=True, n_batch=32)
    prompt = "The prompt is longer than one batch of tokens."
    logprobs = llm(prompt, logprobs=3, echo=True, **PLAIN)["choices"][0]["logprobs"]
    assert llm._own.view().scores is None
    tokens = llm.input_ids[1 : llm.n_tokens]
    expected = llm.logits_to_logprobs(llm.scores[: len(tokens)])[np.arange(len(tokens)), tokens]
    assert logprobs["token_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:-1] == pytest.approx(expected, abs=1e-4)
    assert logprobs["text_offset"][:3] == [0, 1, 2]


def test_streamed_logprobs_are_the_same(load):
    llm = load("qwen3moe")
    whole = llm("xyz", logprobs=2, **PLAIN)["choices"][0]["logprobs"]
    *chunks, _ = (
        chunk["choices"][0]["logprobs"] for chunk in llm("xyz", logprobs=2, stream=True, **PLAIN)
    )
    for column in ("tokens", "text_offset", "token_logprobs"):
        assert [chunk[column][0] for chunk in chunks] == pytest.approx(whole[column], abs=1e-4)


SAMPLE = """
import sys, llamahybrid
llm = llamahybrid.Llama(sys.argv[1], verbose=False, **eval(sys.argv[2]))
print(ascii(llm("x", max_tokens=32, temperature=2, logit_bias={256: -99, 258: -99}, **eval(sys.argv[3]))["choices"]))
"""


@pytest.mark.parametrize(
    ("model", "call", "repeats"),
    [
        ({}, {}, False),
        ({"seed": -1}, {}, False),
        ({"seed": 7}, {"seed": -1}, False),
        ({"seed": 0}, {}, True),
        ({}, {"seed": 7}, True),
    ],
)
def test_only_a_given_seed_repeats_between_processes(model, call, repeats, tiny):
    first, second = (
        run_python(SAMPLE, tiny("qwen3moe"), model, call, check=True).stdout for _ in range(2)
    )
    assert (first == second) == repeats


def test_a_grammar_holds(load):
    grammar = LlamaGrammar.from_string('root ::= ("yes" | "no") "!"')
    for temperature in (0, 1):
        assert text_of(load("qwen3moe")("x", grammar=grammar, temperature=temperature)) in (
            "yes!",
            "no!",
        )


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ("root := x", "expecting ::="),
        ("root ::= x", "Undefined rule"),
        ('other ::= "x"', "root"),
        ('root ::= root "x"', "left recursion"),
    ],
)
def test_a_wrong_grammar_gets_the_parsers_message(grammar, message, load):
    with pytest.raises(ValueError, match=message):
        load("qwen3moe")("x", grammar=LlamaGrammar.from_string(grammar))


def test_a_bias_and_a_processor_both_apply(load):
    llm = load("qwen3moe")
    assert text_of(llm("x", logit_bias={ord("2"): 5000}, **saying(llm, "1"))) == "22"
    assert text_of(llm("x", logit_bias={ord("2"): 50}, **saying(llm, "1"))) == "1"


def test_callbacks_see_the_tokens_so_far_and_real_logits(load):
    llm, seen = load("qwen3moe"), []

    def note(tokens, scores):
        seen.append((tokens.tolist(), int(scores.argmax())))
        return scores

    stop = StoppingCriteriaList(
        [lambda tokens, logits: seen[-1] == (tokens.tolist(), logits.argmax()) and len(tokens) == 5]
    )
    result = llm(
        [1, 2],
        logits_processor=LogitsProcessorList([note]),
        stopping_criteria=stop,
        max_tokens=9,
        **GREEDY,
    )
    assert [tokens for tokens, _ in seen[1:]] == [[*tokens, best] for tokens, best in seen[:-1]]
    assert (result["choices"][0]["finish_reason"], result["usage"]["completion_tokens"]) == (
        "stop",
        3,
    )


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("kind", ["logits_processor", "stopping_criteria"])
@pytest.mark.parametrize("model", ["qwen3moe", "qwen35moe"])
def test_an_exception_in_a_callback_stops_the_call_and_nothing_else(model, kind, error, load):
    llm, expected = load(model), text_of(load(model)("prompt", **PLAIN))

    def fail(tokens, scores):
        if len(tokens) > 10:
            raise error
        return scores if kind == "logits_processor" else False

    with pytest.raises(error):
        llm("prompt", **{kind: fail}, **PLAIN)
    assert text_of(llm("prompt", **PLAIN)) == expected


@pytest.mark.parametrize("model", ["qwen3moe", "qwen35moe"])
def test_a_draft_model_changes_nothing_even_after_a_long_prompt(model, load):
    prompt = random_tokens(20) * 30
    expected = text_of(load(model)(prompt, **PLAIN | {"max_tokens": 100}))
    llm = load(model, draft_model=LlamaPromptLookupDecoding(max_ngram_size=1, num_pred_tokens=10))
    assert text_of(llm(prompt, **PLAIN | {"max_tokens": 100})) == expected


def test_the_low_level_calls_agree_with_generate(load):
    llm = load("qwen35moe")
    expected = list(itertools.islice(llm.generate([1, 2, 3], temp=0), 6))
    llm.reset()
    llm.eval([1, 2, 3])
    for token in expected:
        assert llm.sample(temp=0) == token == np.argmax(llm.eval_logits[-1])
        llm.eval([token])
    llm.n_tokens = 5  # programs wind back this way
    assert llm.sample(temp=0) == expected[2]


def test_tokens_sent_to_generate_join_the_text(load):
    llm = load("qwen35moe")
    tokens = llm.generate([1, 2], temp=0)
    first, second = next(tokens), tokens.send([7, 8])
    assert second == next(load("qwen35moe").generate([1, 2, first, 7, 8], temp=0))


def test_a_suffix_uses_the_models_own_markers(granite, load):
    llm = load(granite)
    llm("def add(a, b):\n", suffix="\nprint(add(1, 2))", max_tokens=1)
    assert (
        llm.detokenize(llm._input_ids, special=True)
        == b"<fim_prefix>def add(a, b):\n<fim_suffix>\nprint(add(1, 2))<fim_middle>"
    )


def test_embeddings_of_several_texts_are_those_of_each(load):
    llm = load("qwen3moe", embedding=True)
    for found, text in zip(llm.embed(["one", "three"]), ["one", "three"], strict=True):
        assert np.allclose(found, llm.embed(text), atol=1e-4)


def test_a_lora_changes_the_text(load, tmp_path):
    lora = fixtures.write_lora(tmp_path / "lora.gguf", "qwen3moe", {"output.weight": (320, 64)})
    assert text_of(load("qwen3moe", lora_path=str(lora))("x", **PLAIN)) != text_of(
        load("qwen3moe")("x", **PLAIN)
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prompt": "x" * 2000}, ValueError, "exceed context window"),
        ({"prompt": [1, 9999]}, ValueError, "9999 is not a token"),
        ({"prompt": [1, -1]}, ValueError, "-1 is not a token"),
        ({"prompt": ["x"]}, TypeError, "list of integers"),
        ({"prompt": None}, TypeError, "prompt must be"),
        ({"prompt": "\ud800"}, ValueError, "surrogates"),
        ({"temperature": "hot"}, TypeError, "temperature must be a number"),
        ({"top_p": float("nan")}, ValueError, "top_p must be finite"),
        ({"repeat_penalty": 0}, ValueError, "greater than 0"),
        ({"logit_bias": {9999: 1}}, ValueError, "logit_bias names 9999"),
        ({"grammar": "root ::= x"}, TypeError, "LlamaGrammar"),
        ({"stop": [1]}, TypeError, "stop must be"),
        ({"logits_processor": [lambda _, scores: scores * np.nan]}, ValueError, "left NaN"),
        ({"temprature": 1}, TypeError, "temprature"),
    ],
)
def test_a_wrong_call_is_named_and_leaves_the_model_usable(arguments, error, message, load):
    llm = load("qwen35moe")
    expected = text_of(llm("x", **PLAIN))
    with pytest.raises(error, match=message):
        llm(**{"prompt": "x"} | arguments)
    assert text_of(llm("x", **PLAIN)) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0, "repeat_penalty": 3},
        {"temperature": 0, "repeat_penalty": 0.3},
        {"temperature": 2, "top_k": 3, "presence_penalty": 5},
        {"temperature": 2, "top_k": 3, "frequency_penalty": -0.5},
        {"temperature": 1, "top_k": 5, "logit_bias": dict.fromkeys(range(1, 300, 2), -math.inf)},
        {"temperature": 1, "top_k": 2, "mirostat_mode": 2},
        {"temperature": 1, "top_k": 0},
    ],
)
def test_drawing_from_the_highest_logits_alone_changes_no_token(options, load):
    llm = load("qwen3moe")

    def tokens(more_biases):
        biases = options.get("logit_bias", {}) | {256: -1e9, 258: -1e9} | more_biases
        llm("abc", max_tokens=60, seed=3, **options | {"logit_bias": biases})
        return llm._input_ids.tolist()

    # A positive bias, though too small to matter, has the whole vocabulary searched.
    assert tokens({}) == tokens({0: 1e-30})


def test_a_suffix_that_cannot_be_used_is_refused(load):
    with pytest.raises(ValueError, match=r"suffix.*fill-in-the-middle"):
        load("qwen3moe")("a", suffix="b")


def test_a_prompt_that_starts_with_bos_gets_no_second(load):
    llm = load("qwen3moe", kv_overrides={"tokenizer.ggml.add_bos_token": True})
    for prompt in ("a", "<|endoftext|>a"):
        assert llm(prompt, max_tokens=1)["usage"]["prompt_tokens"] == 2

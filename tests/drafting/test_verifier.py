"""Whatever is drafted, the reply is the model's own."""

import collections

import numpy as np
import pytest
from support.drafters import knowing
from support.probe import random_tokens
from support.scripted import GREEDY, NO_ENDING, Counter, text_of

from llamahybrid import GGML_TYPE_Q8_0, DraftConfig, LlamaGrammar
from llamahybrid._drafting.length import Lengths
from llamahybrid._engine import sampler

PROMPT = random_tokens(40)
RIGHTNESS = {"right": lambda _: True, "wrong": lambda _: False, "mixed": lambda at: at * at % 7 < 4}


def fixed(source, n_max=3):
    return DraftConfig(source, adaptive=False, n_max=n_max, mtp_min_output_tokens=None)


def reply_and_tokens(llm, **arguments):
    result = llm(PROMPT, draft=None, **{"max_tokens": 48, **NO_ENDING} | arguments)
    return result, llm._input_ids.tolist()


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("rightness", RIGHTNESS)
@pytest.mark.parametrize(
    ("model", "n_max"), [("mtp", 3), ("mtp", 12), ("qwen3moe", 3), ("gpt-oss", 3)]
)
def test_greedy_text_is_unchanged(model, n_max, rightness, cached, load, emulate):
    expected, tokens = reply_and_tokens(load(model), **GREEDY)
    if cached:
        emulate(order="mixed")
    llm = load(
        model,
        draft=fixed(knowing(tokens, RIGHTNESS[rightness]), n_max),
        **{"moe_cache_mib": 0.8} if cached else {},
    )
    counter = Counter(llm)
    assert text_of(llm(PROMPT, max_tokens=48, **GREEDY, **NO_ENDING)) == text_of(expected)
    stats = llm.draft_stats()
    assert (stats.accepted > 0, stats.accepted < stats.drafted) == (
        rightness != "wrong",
        rightness != "right",
    )
    assert rightness != "right" or len(counter.batches) < 18


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.2, "top_k": 30, "top_p": 0.9},
        {"repeat_penalty": 1.5, "presence_penalty": 0.5},
        {"mirostat_mode": 2},
        {"grammar": LlamaGrammar.from_string("root ::= ([a-m] [0-9])+")},
        {"logits_processor": [lambda history, scores: np.roll(scores, len(history))]},
    ],
)
def test_a_seed_gives_the_same_text_at_any_draft_length(sampling, load):
    llm = load("mtp")
    expected, tokens = reply_and_tokens(llm, seed=5, **sampling)
    for n_max in (1, 3):
        draft = fixed(knowing(tokens, RIGHTNESS["mixed"]), n_max)
        assert text_of(
            llm(PROMPT, seed=5, max_tokens=48, draft=draft, **NO_ENDING, **sampling)
        ) == text_of(expected)
    assert llm.draft_stats().accepted > 10


def chi_square_of_second_tokens(llm):
    """The first token is forced; the second, of four, always has the likeliest as its draft."""
    llm.eval([1, 2])
    logits = np.array(llm.eval_logits[0][:4]) / 0.8
    expected = 600 * np.exp(logits) / np.exp(logits).sum()

    def restrict(history, scores):
        allowed = np.arange(len(scores)) < 4 if len(history) > 1 else np.arange(len(scores)) == 2
        return np.where(allowed, scores, -np.inf)

    counts, draft = collections.Counter(), fixed(lambda _: [expected.argmax()], 1)
    for seed in range(600):
        llm(
            [1],
            max_tokens=3,
            temperature=0.8,
            top_p=1,
            min_p=0,
            seed=seed,
            logits_processor=[restrict],
            draft=draft,
        )
        counts[int(llm._input_ids[2])] += 1
    assert 0 < llm.draft_stats().accepted < llm.draft_stats().drafted == 600
    return sum((counts[token] - expected[token]) ** 2 / expected[token] for token in range(4))


def test_the_sampled_distribution_is_the_targets(load):
    assert chi_square_of_second_tokens(load("qwen3moe")) < 16.3  # p = 0.001


def test_that_statistic_catches_a_rule_that_redraws_from_the_whole_distribution(load, monkeypatch):
    draw = sampler.Sampler.draw

    def without_the_residual(self, sequence, position=None):
        token = draw(self, sequence, position)
        return (
            token if token == sequence.tokens[sequence.length] else draw(self, sequence, position)
        )

    monkeypatch.setattr(sampler.Sampler, "draw", without_the_residual)
    assert chi_square_of_second_tokens(load("qwen3moe")) > 50


@pytest.mark.parametrize("model", ["mtp", "qwen3moe"])
def test_stops_limits_logprobs_and_the_next_turn_are_as_without_a_drafter(model, load):
    letters = {"grammar": LlamaGrammar.from_string("root ::= [a-z]+"), **GREEDY}
    plain = load(model, draft=None)
    whole, tokens = reply_and_tokens(plain, **letters)
    llm = load(model, draft=fixed(knowing(tokens, RIGHTNESS["right"])))
    for limit in [
        *({"stop": text_of(whole)[at : at + 4]} for at in range(9, 13)),
        {"max_tokens": 7},
    ]:
        arguments = {"max_tokens": 48, "logprobs": 2, **letters, **NO_ENDING} | limit
        found, expected = llm(PROMPT, **arguments), plain(PROMPT, **arguments)
        assert text_of(found) == text_of(expected)
        assert found["usage"]["total_tokens"] == expected["usage"]["total_tokens"]
        ours, theirs = (
            each["choices"][0]["logprobs"]["token_logprobs"] for each in (found, expected)
        )
        assert ours == pytest.approx(theirs, abs=1e-3)
        assert text_of(llm(PROMPT, stream=True, **arguments)) == text_of(expected)
        longer = [*llm._input_ids.tolist(), 3]
        assert text_of(llm(longer, **letters)) == text_of(plain(longer, **letters))


@pytest.mark.parametrize("model", ["mtp", "qwen3moe"])
def test_rollback_with_a_quantised_kv_cache(model, load):
    llm = load(model, type_k=GGML_TYPE_Q8_0, type_v=GGML_TYPE_Q8_0, flash_attn=True)
    expected, tokens = reply_and_tokens(llm, max_tokens=24, **GREEDY)
    draft = fixed(knowing(tokens, RIGHTNESS["mixed"]))
    assert text_of(llm(PROMPT, max_tokens=24, draft=draft, **GREEDY, **NO_ENDING)) == text_of(
        expected
    )


def simulate(chooser, acceptance, growth, n_steps, seed=0):
    """The speed, as a share of plain decoding's, and the number of changes of length."""
    rng, tokens, seconds, lengths = np.random.default_rng(seed), 0, 0, []
    for _ in range(n_steps):
        lengths.append(length := chooser.choose(999, 0))
        accepted = min(length, rng.geometric(1 - acceptance) - 1)
        cost = (1 + growth * length) * rng.uniform(0.95, 1.05)
        chooser.record(length, [accepted] * bool(length), cost, 0)
        tokens, seconds = tokens + accepted + 1, seconds + cost
    return tokens / seconds, np.count_nonzero(np.diff(lengths))


@pytest.mark.parametrize(
    ("acceptance", "growth"), [(0, 0.4), (0.45, 0.6), (0.5, 0.15), (0.75, 0.3), (0.9, 0.1)]
)
def test_the_chosen_length_earns_nearly_what_the_best_fixed_one_does(acceptance, growth):
    best = max(sum(acceptance**k for k in range(n + 1)) / (1 + growth * n) for n in range(8))
    speed, n_changes = simulate(Lengths(7, 2), acceptance, growth, 3000)
    assert speed > 0.96 * best and n_changes < 3000 / 20


def test_drafting_starts_again_when_it_begins_to_pay():
    simulate(chooser := Lengths(3, 2), 0, 0.3, 500)
    assert simulate(chooser, 0.85, 0.3, 3000)[0] > 1.4


def test_a_length_is_not_blamed_for_a_cold_cache_or_a_new_graph():
    """Drafts pay at any miss rate, but the plain steps on trial meet a warmer cache."""
    chooser, lengths = Lengths(1, 1), []
    for step in range(60):
        lengths.append(length := chooser.choose(999, 0))
        miss_rate = max(0.1, 1 - 0.1 * step)
        is_new = len(lengths) < 3 or len(set(lengths[-3:])) > 1
        seconds = 1 + 0.2 * length + (1 + length) * miss_rate + 0.5 * is_new
        chooser.record(length, [1] * bool(length), seconds, miss_rate)
    assert lengths[6:12] == [0] * 6 and all(lengths[12:])


@pytest.mark.parametrize("seed", range(20))
def test_a_drafter_that_is_never_right_is_given_up_whatever_the_clock_says(seed):
    """Another program slows the machine in spells, so plain steps may seem the slower ones."""
    chooser, n_drafted = Lengths(3, 2), 0
    slowdowns = np.random.default_rng(seed).lognormal(sigma=1, size=50).repeat(8)
    for slowdown in slowdowns:
        n_drafted += (length := chooser.choose(999, 0))
        chooser.record(length, [0] * bool(length), slowdown * (1 + 0.1 * length), 0)
    assert 0 < n_drafted < len(slowdowns) / 4

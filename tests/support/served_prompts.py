"""Whether a server's reply from a reused prefix is that of a fresh read."""

import random
import shlex

import pytest

from support.probe import random_tokens
from support.processes import exchange

EXACT = shlex.split("-fa off -ctk f32 -ctv f32 -ctkd f32 -ctvd f32 --mtp-min-output-tokens none")
ENDLESS = {"temperature": 0, "logit_bias": [[256, False], [258, False]], "return_tokens": True}
PROBED = {"n_predict": 5, "n_probs": 8, **ENDLESS}


def post(url, route, body):
    status, reply = exchange(url, route, body)
    assert status == 200, reply
    return reply


def ask(url, prompt, **more):
    return post(url, "completion", {"prompt": prompt, **PROBED, **more})


def n_cached(reply):
    return reply["timings"]["cache_n"]


def logprobs(reply):
    steps = reply.get("completion_probabilities") or reply["choices"][0]["logprobs"]["content"]
    return [each["logprob"] for step in steps for each in step["top_logprobs"]]


def assert_same(reply, fresh):
    assert n_cached(fresh) == 0 and len(logprobs(fresh)) >= 8
    assert logprobs(reply) == pytest.approx(logprobs(fresh), abs=2e-4)


def assert_fresh(url, reply, prompt, **more):
    assert_same(reply, ask(url, prompt, cache_prompt=False, **more))


def assert_reuses(n_tokens, url, prompt):
    reply = ask(url, prompt)
    assert n_cached(reply) == n_tokens
    assert_fresh(url, reply, prompt)


def check_random_session(url, seed, n_turns=8, longest=600):
    """Each prompt edits an earlier text. Some come together, in one request. Gives the tokens reused."""
    chance, texts, asked = random.Random(seed), [random_tokens(300, 1000 * seed)], []
    for turn in range(n_turns):
        prompts = []
        for number in range(chance.choice([1, 1, 3])):
            text = chance.choice(texts)
            added = random_tokens(chance.randrange(120), 1000 * seed + 10 * turn + number + 1)
            prompts.append((text[: 1 + int(chance.uniform(0, 2) * len(text))] + added)[:longest])
        replies = ask(url, prompts if prompts[1:] else prompts[0])
        for prompt, reply in zip(prompts, replies if prompts[1:] else [replies], strict=True):
            texts.append(prompt + reply["tokens"])
            asked.append((prompt, reply))
    for prompt, reply in asked:
        assert_fresh(url, reply, prompt)
    return sum(n_cached(reply) for _, reply in asked)

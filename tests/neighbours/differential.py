"""Runs the same calls through the stock package and ours, in one process.

Arguments: FIRST_IMPORT QUANTISED_MOE MODEL...
"""

import contextlib
import importlib
import itertools
import sys

import numpy as np

first, quantised, *models = sys.argv[1:]
importlib.import_module(first).Llama  # noqa: B018  (loads its libraries)
stock, ours = map(importlib.import_module, ("llama_cpp", "llamahybrid"))
assert stock.__version__ == "0.3.38" and "llamahybrid" not in stock.Llama.__module__
assert not {name for name in dir(stock) if not name.startswith("_")} - {*ours.__all__}

from support.probe import EXACT, mean_kl  # noqa: E402  (llamahybrid may not come first)

from llamahybrid._native import kernels  # noqa: E402

PROMPT = "The three primary colours are"
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Name a fruit."},
]
GREEDY = {"temperature": 0, "max_tokens": 12}
LETTERS = "root ::= [a-z ]+"  # random models would otherwise stop within a character
TEXTS = ["one", "two words", PROMPT]
ROUNDING = 1e-5  # of a row's length: sums of floats in another order differ by about 1e-7


def shape(value):
    if isinstance(value, dict):
        return {
            key: "ranked" if key == "top_logprobs" else shape(each)
            for key, each in sorted(value.items())
        }
    if isinstance(value, list):
        return sorted({repr(shape(each)) for each in value})
    return "float" if isinstance(value, np.floating) else type(value).__name__


def without_additions(package, reply):
    """Ours has these two keys more, and no other."""
    if package is ours:
        del reply["timings"], reply["usage"]["prompt_tokens_details"]
    return reply


def results(package, path):
    """What must be equal."""
    settings = {"n_ctx": 256, "n_threads": 2, "n_threads_batch": 2, "flash_attn": False}
    llm = package.Llama(path, logits_all=True, verbose=False, **settings)
    options = GREEDY | {"grammar": package.LlamaGrammar.from_string(LETTERS, verbose=False)}
    yield list(itertools.islice(llm.generate(llm.tokenize(PROMPT.encode()), temp=0), 24))
    for more in ({}, {"logprobs": 2}, {"echo": True}, {"stop": ["e"]}, {"repeat_penalty": 1.5}):
        llm.reset()
        reply = without_additions(package, llm(PROMPT, **options | more))
        yield (
            shape(reply),
            reply["choices"][0]["text"],
            reply["choices"][0]["finish_reason"],
            reply["usage"],
        )
    llm.reset()
    chunks = list(llm(PROMPT, stream=True, **options))
    yield shape(chunks), "".join(chunk["choices"][0]["text"] for chunk in chunks)
    llm.reset()
    reply = without_additions(package, llm.create_chat_completion(MESSAGES, **options))
    yield shape(reply), reply["choices"], reply["usage"]
    llm.reset()
    yield shape(list(llm.create_chat_completion(MESSAGES, stream=True, **options)))
    llm.close()
    llm = package.Llama(path, n_ctx=256, embedding=True, pooling_type=1, verbose=False)
    reply = llm.create_embedding(TEXTS)
    yield shape(reply), reply["usage"]
    llm.close()


def rows_of_numbers(package, path):
    """What must be equal but for rounding, by name."""
    settings = {"n_ctx": 256, "n_threads": 2, "n_threads_batch": 2, "verbose": False, **EXACT}
    with contextlib.closing(package.Llama(path, logits_all=True, **settings)) as llm:
        llm.eval(tokens := llm.tokenize(PROMPT.encode()))
        yield "logits", np.array(llm.scores[: len(tokens)])
    for pooling in ("none", "mean", "cls", "last"):
        kind = getattr(package, f"LLAMA_POOLING_TYPE_{pooling.upper()}")
        llm = package.Llama(path, embedding=True, pooling_type=kind, **settings)
        # Without pooling, the stock package gives wrong rows after the first text.
        texts = [PROMPT] if pooling == "none" else TEXTS
        with contextlib.closing(llm):
            yield (
                pooling,
                np.array([row["embedding"] for row in llm.create_embedding(texts)["data"]]),
            )
            yield f"{pooling}, normalised", np.array(llm.embed(texts, normalize=True))


def logits(package, tokens, batch):
    llm = package.Llama(quantised, n_ctx=256, n_threads=2, logits_all=True, verbose=False)
    for start in range(0, len(tokens), batch):
        llm.eval(tokens[start : start + batch])
    found = np.array(llm.scores[: len(tokens)])
    llm.close()
    return found


# Quantised experts round differently in our kernels, as they do in stock's at another batch size.
llm = stock.Llama(quantised, n_ctx=256, n_threads=2, verbose=False)
tokens = llm.tokenize(PROMPT.encode())
tokens += itertools.islice(llm.generate(list(tokens), temp=0), 64)
llm.close()
expected = logits(stock, tokens, 1)
own_spread = mean_kl(logits(stock, tokens, len(tokens)), expected)
distance = mean_kl(logits(ours, tokens, 1), expected)
assert distance < 2 * own_spread, (distance, own_spread)


def compare(path):
    for expected, found in zip(results(stock, path), results(ours, path), strict=True):
        assert found == expected, f"{path}\nstock: {expected}\nours:  {found}"
    found_rows = dict(rows_of_numbers(ours, path))
    for name, expected in rows_of_numbers(stock, path):
        found = found_rows[name]
        assert found.shape == expected.shape, (path, name)
        errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
        assert errors.max() < ROUNDING, (path, name, errors)


for path in models:
    # The distance above holds our kernels' rounding. A quantised model's exact text needs llama.cpp's.
    with kernels.stock() if "Q8_0" in path else contextlib.nullcontext():
        compare(path)

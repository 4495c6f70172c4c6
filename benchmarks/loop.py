"""Measured: our token loop against llama-bench and the stock package, and its own cost by position.

Needs scripts/prepare-extended-tests, for the stock package.
"""

import importlib
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import shared

from devtools import synthetic
from llamahybrid import Llama
from llamahybrid._planning.hardware import usable_cores

BUILD = Path(__file__).parents[1] / "build"
PROMPT = "Once upon a time"
N_TOKENS, N_ROUNDS = 24, 24  # short turns, as the speed of a shared machine drifts within seconds


def speed(llm: Any) -> float:
    times: list[float] = []

    def note(*_: object) -> bool:
        times.append(time.perf_counter())
        return False

    llm.reset()
    list(llm(PROMPT, max_tokens=N_TOKENS + 1, seed=1, stream=True, stopping_criteria=note))
    del times[N_TOKENS + 1 :]
    return (len(times) - 1) / (times[-1] - times[0])


def own_costs(model: str) -> Iterator[float]:
    """The seconds that each token of an endless reply takes outside llama.cpp's decode."""
    llm = Llama(model, n_ctx=8448, n_threads=1, verbose=False)
    decode, in_model = llm._engine.runner._try_to_decode, [0.0]

    def timed_decode(run: Any) -> bool:
        start = time.perf_counter()
        is_done = decode(run)
        in_model[0] = time.perf_counter() - start
        return is_done

    llm._engine.runner._try_to_decode = timed_decode  # type: ignore[method-assign]
    letters_only = dict.fromkeys(range(ord("a"), ord("z") + 1), 100.0)  # one chunk for each token
    stream = llm(PROMPT, max_tokens=None, stream=True, stop=["NO END"], logit_bias=letters_only)
    start = time.perf_counter()
    for _ in stream:
        yield time.perf_counter() - start - in_model[0]
        start = time.perf_counter()


def llama_bench() -> float:
    flags = f"-p 0 -n {N_TOKENS} -r 1 -t {threads} -fa off -o json".split()
    printed = subprocess.run(
        [BUILD / "native/bin/llama-bench", "-m", path, *flags], capture_output=True, check=True
    ).stdout
    return float(json.loads(printed)[0]["avg_ts"])


subprocess.run(
    ["cmake", "--build", BUILD / "native", "--target", "llama-bench"],
    check=True,
    stdout=subprocess.DEVNULL,
)
sys.path.append(str(BUILD / "neighbours"))
path, threads = shared.granite(), usable_cores()
ours, stock = (
    kind(
        path, n_ctx=512, flash_attn=False, n_threads=threads, n_threads_batch=threads, verbose=False
    )
    for kind in (Llama, importlib.import_module("llama_cpp").Llama)
)
speed(ours), speed(stock)  # llama-bench warms up too
# Ours runs right after llama-bench's timed part, and on both sides of stock.
rounds = [
    (llama_bench(), speed(ours), speed(stock), speed(stock), speed(ours)) for _ in range(N_ROUNDS)
]
print(f"Granite, {threads} threads: {median(each[1] for each in rounds):.1f} tokens/s")
for name, ratios in {
    "llama-bench": [first / bench for bench, first, *_ in rounds],
    "stock": [(first + last) / sum(stocks) for _, first, *stocks, last in rounds],
}.items():
    low, middle, high = quantiles(ratios)
    print(f"{middle:.3f}x {name} (quartiles {low:.2f} and {high:.2f})")

with tempfile.TemporaryDirectory() as folder:
    synthetic.write_model(tiny := f"{folder}/tiny.gguf", synthetic.Shape("qwen3moe", n_layer=1))
    places = (100, 8000)
    replies = [itertools.islice(own_costs(tiny), at - 50, at + 50) for at in places]
    in_turns = list(zip(*replies, strict=True))
    for number, at in enumerate(places):
        cost = median(pair[number] for pair in in_turns)
        print(f"the loop's own cost at token {at:,}: {cost * 1e6:.0f} microseconds")

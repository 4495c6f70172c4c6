"""Measured: our token loop against llama-bench and the stock package, and its own cost by position.

Needs scripts/prepare-extended-tests, for the stock package.
"""

import importlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import shared

from llamahybrid import Llama, _synthetic
from llamahybrid._hardware import usable_cores

BUILD = Path(__file__).parents[1] / "build"
N_TOKENS, N_ROUNDS = 64, 7


def token_times(llm: Any, n_tokens: int, **options: Any) -> list[float]:
    times: list[float] = []

    def note(*_: object) -> bool:
        times.append(time.perf_counter())
        return False

    llm.reset()
    for _ in llm(
        "Once upon a time",
        max_tokens=n_tokens,
        seed=1,
        stream=True,
        stopping_criteria=note,
        **options,
    ):
        pass
    return times[:n_tokens]


def speed(llm: Any) -> float:
    times = token_times(llm, N_TOKENS + 1)
    return (len(times) - 1) / (times[-1] - times[0])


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
    kind(path, n_ctx=512, n_threads=threads, n_threads_batch=threads, verbose=False)
    for kind in (Llama, importlib.import_module("llama_cpp").Llama)
)
rounds = [(speed(ours), llama_bench(), speed(stock)) for _ in range(N_ROUNDS)]
print(
    f"Granite, {threads} threads: {median(each[0] for each in rounds):.1f} tokens/s, "
    f"{median(a / b for a, b, _ in rounds):.2f}x llama-bench, {median(a / c for a, _, c in rounds):.2f}x stock"
)

with tempfile.TemporaryDirectory() as folder:
    _synthetic.write_model(tiny := f"{folder}/tiny.gguf", _synthetic.Shape("qwen3moe", n_layer=1))
    llm = Llama(tiny, n_ctx=8448, n_threads=1, verbose=False)
    decode = llm._sequence._run
    in_model: list[float] = []

    def timed_decode(*arguments: Any) -> None:
        start = time.perf_counter()
        decode(*arguments)
        in_model.append(time.perf_counter() - start)

    llm._sequence._run = timed_decode  # type: ignore[assignment]
    times = token_times(llm, 8200, stop=["no such text"], logit_bias={256: -1e9, 258: -1e9})
    for at in (100, 8000):
        own = median(
            times[token] - times[token - 1] - in_model[token] for token in range(at - 50, at + 50)
        )
        print(f"the loop's own cost at token {at:,}: {own * 1e6:.0f} microseconds")

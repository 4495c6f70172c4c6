"""Measured: the Qwen3.6 shape with too little RAM and no GPU, against the stock package.

Needs Linux, and scripts/prepare-extended-tests for the stock package. A process of its own holds
the RAM beyond what is to be free. Each run is a new process, with none of the file in the page cache.
"""

import argparse
import contextlib
import importlib
import json
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import psutil

N_PROMPT, N_SETTLING, N_REPLY, FIRST_WORD = 512, 32, 128, 300
SIDES = ("stock", "cold", "warm")  # ours without a profile, and with that of the run before


def load(side: str, path: str) -> Any:
    settings = {"n_ctx": 2048, "n_threads": 2, "n_threads_batch": 2, "flash_attn": True}
    if side != "stock":
        return importlib.import_module("llamahybrid").Llama(
            path, draft=None, verbose=False, **settings
        )
    sys.path.append(str(Path(__file__).parents[1] / "build/neighbours"))
    stock = importlib.import_module("llama_cpp")
    params = stock.llama_model_default_params()
    params.use_extra_bufts = False
    vars(stock.llama_cpp)["llama_model_default_params"] = lambda: params
    return stock.Llama(path, verbose=False, **settings)


def timed(llm: Any, batches: list[list[int]]) -> tuple[float, float]:
    """The seconds, and the MB that were read from disk."""
    process = psutil.Process()
    start, before = time.perf_counter(), process.io_counters().read_bytes
    for batch in batches:
        llm.eval(batch)
    return time.perf_counter() - start, (process.io_counters().read_bytes - before) / 1e6


def run(side: str, path: str) -> dict[str, float]:
    """A prompt and its reply, then another prompt, far away in the text."""
    start = time.perf_counter()
    llm = load(side, path)
    first = FIRST_WORD + 10_000 * (side == "warm")  # a text that the profile has not seen
    text = list(range(first, first + N_PROMPT + N_SETTLING + N_REPLY))
    first_prompt, _ = timed(llm, [text[:N_PROMPT]])
    first_token = time.perf_counter() - start
    timed(llm, [[token] for token in text[N_PROMPT:-N_REPLY]])
    reply, reply_mb = timed(llm, [[token] for token in text[-N_REPLY:]])
    prompt, prompt_mb = timed(llm, [list(range(first + 5000, first + 5000 + N_PROMPT))])
    figures = {
        "first token, s": first_token,
        "first prompt, tokens/s": N_PROMPT / first_prompt,
        "decoding, tokens/s": N_REPLY / reply,
        "decoding, MB a token": reply_mb / N_REPLY,
        "later prompt, tokens/s": N_PROMPT / prompt,
        "later prompt, MB": prompt_mb,
        "resident, MiB": psutil.Process().memory_info().rss / 2**20,
    }
    if side != "stock":
        figures["planned, MiB"] = llm.plan.memory["host"]["total"]
        figures["moe_ram_mib"] = llm.plan.settings.get("moe_ram_mib", 0)
    llm.close()
    return figures


def forget(path: str) -> None:
    with Path(path).open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def leaving_free(size: float) -> Iterator[None]:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
    with contextlib.ExitStack() as held:
        while (excess := int(psutil.virtual_memory().available - size)) > 16 << 20:
            held.enter_context(mmap.mmap(-1, min(excess, 1 << 30), flags))
        yield


def compare(ratio: float, n_rounds: int) -> None:
    import shared

    from llamahybrid._native.rates import measure_disk

    path, runs = shared.qwen(), []
    with leaving_free(Path(path).stat().st_size / ratio):
        print(f"{psutil.virtual_memory().available / 1e9:.2f} GB free")
        for _ in range(n_rounds):
            print(f"the disk reads {measure_disk(path):.2f} GB/s", flush=True)
            with tempfile.TemporaryDirectory() as profiles:
                for side in SIDES:
                    forget(path)
                    command = [sys.executable, __file__, "--run", side, path]
                    environment = os.environ | {"LLAMAHYBRID_CACHE": profiles}
                    runs.append(json.loads(subprocess.check_output(command, env=environment)))
    print(f"{'':24}" + "".join(f"{side:>24}" for side in SIDES))
    for name in runs[1]:
        columns = (
            [each.get(name, 0) for each in runs[at :: len(SIDES)]] for at in range(len(SIDES))
        )
        cells = (f"{median(each):.1f} ({min(each):.1f}-{max(each):.1f})" for each in columns)
        print(f"{name:24}" + "".join(f"{cell:>24}" for cell in cells))


def read_long_prompt(ratio: float, n_tokens: int) -> None:
    import shared

    from llamahybrid import Llama
    from llamahybrid._native import lib

    forget(path := shared.qwen())
    with (
        leaving_free(Path(path).stat().st_size / ratio),
        Llama(
            path, n_ctx=n_tokens + N_REPLY, draft=None, moe_cache_profile=False, verbose=False
        ) as llm,
    ):
        seconds, read_mb = timed(llm, [list(range(FIRST_WORD, FIRST_WORD + n_tokens))])
        n_passes = lib.lh_get_pass_facts(llm._engine.runner.pointer).n_passes
        print(f"{n_tokens / seconds:.1f} tokens/s; passes: {n_passes}; {llm.plan.settings}")
        print(f"read from disk: {llm.cache_stats().disk_reads} experts, {read_mb:.0f} MB")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ratio", type=float, default=1.5, help="of the file's size to the free RAM")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--prompt", type=int, help="only read one prompt of this many tokens")
parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
if (args := parser.parse_args()).run:
    print(json.dumps(run(*args.run)))
elif args.prompt:
    read_long_prompt(args.ratio, args.prompt)
else:
    compare(args.ratio, args.rounds)

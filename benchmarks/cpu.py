"""Measured: our default settings without a GPU, against llama-cpp-python or ik_llama.cpp.

Needs Linux, and scripts/prepare-extended-tests for llama-cpp-python. All take turns, on random tokens
and without a drafter. A peer is counted at the better of its modes.
"""

import argparse
import contextlib
import importlib
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import shared

from llamahybrid._planning.hardware import usable_cores

N_PROMPT, N_REPLY, N_WARM_UP = 512, 32, 32
MODELS: dict[str, Callable[[], str]] = {
    "granite": shared.granite,
    "granite-iq4": partial(shared.granite, "granite-iq4"),
    "qwen": shared.qwen,
    "qwen-iq4": partial(shared.qwen, "iq4_xs"),
}
THREADS = {"n_threads": usable_cores(), "n_threads_batch": usable_cores()}
SETTINGS: dict[str, dict[str, Any]] = {
    "llamahybrid": {"draft": None, "verbose": False},
    "llama_cpp": {"flash_attn": True, "verbose": False, **THREADS},
}
NEIGHBOURS = str(Path(__file__).parents[1] / "build/neighbours")
PEAK = """
import importlib, re, sys
sys.path.append({folder!r})
importlib.import_module({package!r}).Llama({path!r}, n_ctx=1024, **{settings!r}).eval(range(100, 612))
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10)
"""
Speeds = dict[str, float]  # tokens/s, by phase


def speed(llm: Any, n_batches: int, batch_size: int) -> float:
    batches = [random.choices(range(llm.n_vocab()), k=batch_size) for _ in range(n_batches)]
    start = time.perf_counter()
    for batch in batches:
        llm.eval(batch)
    return n_batches * batch_size / (time.perf_counter() - start)


def in_python(package: str, path: str, depth: int) -> Speeds:
    """It loads the model anew, as a peer's copy of the weights may have pushed it out of RAM."""
    kind = importlib.import_module(package).Llama
    with contextlib.closing(kind(path, n_ctx=depth + 1024, **SETTINGS[package])) as llm:
        speed(llm, 1, depth or N_WARM_UP)
        if depth:
            return {"decode": speed(llm, N_REPLY, 1)}
        llm.reset()
        prefill = speed(llm, 1, N_PROMPT)
        llm.reset()
        return {"prefill": prefill, "decode": speed(llm, N_REPLY, 1)}


def ik_llama(program: str, path: str, depth: int, repacks: int) -> Speeds:
    tests = f"-p 0 -n 0 -gp {depth},{N_REPLY}" if depth else f"-p {N_PROMPT} -n {N_REPLY}"
    flags = f"{tests} -t {usable_cores()} -rtr {repacks} -r 1 -o json"
    output = subprocess.run([program, "-m", path, *flags.split()], capture_output=True, check=True)
    return {"decode" if r["n_gen"] else "prefill": r["avg_ts"] for r in json.loads(output.stdout)}


def compare(path: str, args: argparse.Namespace) -> None:
    runs = [partial(in_python, "llamahybrid", path, args.depth)]
    if args.ik_llama:
        runs += [partial(ik_llama, args.ik_llama, path, args.depth, repacks) for repacks in (0, 1)]
    else:
        runs += [partial(in_python, "llama_cpp", path, args.depth)]
    rounds = [[run() for run in runs] for _ in range(args.rounds)]
    for phase in rounds[0][0]:
        ours, *modes = ([each[at][phase] for each in rounds] for at in range(len(runs)))
        best = max(modes, key=median)
        ratios = [a / b for a, b in zip(ours, best, strict=True)]
        speeds = f"{median(ours):.1f} against {median(best):.1f} tokens/s"
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {phase}: {median(ratios):.2f}x ({spread}), {speeds}", flush=True)


def print_peaks(path: str) -> None:
    for package, settings in SETTINGS.items():
        code = PEAK.format(folder=NEIGHBOURS, package=package, path=path, settings=settings)
        peak = subprocess.check_output([sys.executable, "-c", code])
        print(f"  peak memory of {package}: {int(peak):,} MiB")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", choices=MODELS, action="append", help="all of them by default")
parser.add_argument("--ik-llama", metavar="PATH", help="ik_llama.cpp's llama-bench, as the peer")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--depth", type=int, default=0, help="only decode, after this many tokens")
parser.add_argument("--memory", action="store_true", help="measure peak memory instead of speed")
arguments = parser.parse_args()
sys.path.append(NEIGHBOURS)
for model in arguments.model or MODELS:
    print(Path(file := MODELS[model]()).name, flush=True)
    print_peaks(file) if arguments.memory else compare(file, arguments)

"""Measured: our default settings without a GPU, against llama-cpp-python or ik_llama.cpp.

Needs Linux, and scripts/prepare-extended-tests for llama-cpp-python. The engines take short turns, on
random tokens and without a drafter. Both stay loaded, so the RAM must hold a model twice. A peer is
counted at the better of its modes. It prints the median of the turns' ratios, and their quartiles.
"""

import argparse
import contextlib
import importlib
import json
import random
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import shared

from llamahybrid._planning.hardware import usable_cores

N_PROMPT, N_REPLY = 512, 32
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
BATCHES = {"prefill": (1, N_PROMPT), "decode": (N_REPLY, 1)}  # how many, and of how many tokens
Speeds = Generator[float, None, None]  # tokens/s. An engine is idle until its next one is wanted.


def speed(llm: Any, n_batches: int, batch_size: int) -> float:
    batches = [random.choices(range(llm.n_vocab()), k=batch_size) for _ in range(n_batches)]
    start = time.perf_counter()
    for batch in batches:
        llm.eval(batch)
    return n_batches * batch_size / (time.perf_counter() - start)


def in_python(package: str, path: str, depth: int, phases: list[str]) -> Speeds:
    kind = importlib.import_module(package).Llama
    n_ctx = depth + N_PROMPT + N_REPLY * len(phases)
    with contextlib.closing(kind(path, n_ctx=n_ctx, **SETTINGS[package])) as llm:
        speed(llm, 1, depth or N_PROMPT)
        for phase in phases:
            if not depth:
                llm.reset()
            yield speed(llm, *BATCHES[phase])


def ik_llama(program: str, repacks: int, path: str, depth: int, phases: list[str]) -> Speeds:
    """A short test runs twice, as its first run pays for the pages of a new context."""
    if depth:
        tests = "-r 1 -p 0 -n 0" + f" -gp {depth},{N_REPLY}" * len(phases)
    else:
        flags = {"prefill": f"-p {N_PROMPT}", "decode": f"-n {N_REPLY}"}
        tests = "-r 2 " + " ".join(flags[phase] for phase in phases)
    command = [program, "-m", path, *f"{tests} -t {usable_cores()} -rtr {repacks} -o json".split()]
    peer = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    assert peer.stdout
    try:
        for line in peer.stdout:
            if '"samples_ts"' in line:
                peer.send_signal(signal.SIGSTOP)  # between two tests, so its clock is not running
                yield json.loads(f"{{{line}}}")["samples_ts"][-1]
                peer.send_signal(signal.SIGCONT)
        if peer.wait():
            raise subprocess.CalledProcessError(peer.returncode, command)
    finally:
        peer.kill()
        peer.wait()


def compare(path: str, args: argparse.Namespace) -> None:
    phases = ["decode"] if args.depth else list(BATCHES)
    turns = [phase for phase in phases for _ in range(args.rounds)]
    modes = [partial(in_python, "llama_cpp")]
    if args.ik_llama:
        modes = [partial(ik_llama, args.ik_llama, repacks) for repacks in (0, 1)]
    pairs: dict[tuple[str, int], list[tuple[float, float]]] = defaultdict(list)
    with contextlib.closing(in_python("llamahybrid", path, args.depth, turns * len(modes))) as ours:
        for number, mode in enumerate(modes):
            for phase, theirs in zip(turns, mode(path, args.depth, turns), strict=True):
                pairs[phase, number].append((next(ours), theirs))
    for phase in phases:
        by_mode = (pairs[phase, number] for number in range(len(modes)))
        hardest = min(by_mode, key=lambda each: median(a / b for a, b in each))
        low, middle, high = quantiles((a / b for a, b in hardest), method="inclusive")
        speeds = " against ".join(f"{median(side):.1f}" for side in zip(*hardest, strict=True))
        print(f"  {phase}: {middle:.2f}x ({low:.2f} to {high:.2f}), {speeds} tokens/s", flush=True)


def print_peaks(path: str) -> None:
    for package, settings in SETTINGS.items():
        code = PEAK.format(folder=NEIGHBOURS, package=package, path=path, settings=settings)
        peak = subprocess.check_output([sys.executable, "-c", code])
        print(f"  peak memory of {package}: {int(peak):,} MiB")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", choices=MODELS, action="append", help="all of them by default")
parser.add_argument("--ik-llama", metavar="PATH", help="ik_llama.cpp's llama-bench, as the peer")
parser.add_argument("--rounds", type=int, default=9, help="at least 2")
parser.add_argument("--depth", type=int, default=0, help="only decode, after this many tokens")
parser.add_argument("--memory", action="store_true", help="measure peak memory instead of speed")
parser.add_argument("--kernels", choices=shared.WITHOUT_AVX512, help="for a peer that is built so")
arguments = parser.parse_args()
if arguments.kernels:
    shared.avoid_avx512(arguments.kernels)
sys.path.append(NEIGHBOURS)
for model in arguments.model or MODELS:
    print(Path(file := MODELS[model]()).name, flush=True)
    print_peaks(file) if arguments.memory else compare(file, arguments)

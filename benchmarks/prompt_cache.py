"""The prompt cache: tokens computed in agents' sessions, and, measured, a restart, a search and its memory."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import psutil
import shared

from devtools import sessions, synthetic
from llamahybrid import Llama
from llamahybrid._engine.prompt_cache import Text
from llamahybrid._tools.bench.runs import sample_tokens

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.processes import LLAMAHYBRID, http_server
from support.served_prompts import post

QWEN_TEMPLATE = (
    Path(__file__).parents[1] / "vendor/src/vendor/llama.cpp/models/templates/Qwen3.5-4B.jinja"
)
LETTERS = dict.fromkeys(range(ord("a"), ord("z") + 1), 50.0)
N_PREFIX, N_RESTARTS, N_ENTRIES, ENTRY_LENGTH, N_TURNS = 4096, 3, 100, 100_000, 1000
MIB = 2**20


def recurrent_model(folder: str) -> str:
    """A tiny one, with Qwen3.5's template and a token for each byte."""

    def vocabulary(writer: object, n_vocab: int) -> None:
        template = QWEN_TEMPLATE.read_text(encoding="utf-8")
        synthetic.add_byte_vocabulary(writer, n_vocab, template, ["<think>", "</think>"])  # type: ignore[arg-type]

    shape = synthetic.Shape("qwen35moe")
    synthetic.write_model(path := f"{folder}/recurrent.gguf", shape, add_vocabulary=vocabulary)
    return path


def computed_tokens(folder: str) -> None:
    model, options = recurrent_model(folder), {"max_tokens": 32, "logit_bias": LETTERS, "seed": 1}
    command = [*LLAMAHYBRID, "serve", model, "-c", 4096, "-fa", "on"]
    with Llama(model, n_ctx=4096, flash_attn=True, verbose=False) as llm:
        for kind in sessions.KINDS:
            llm.reset()
            kind(python := sessions.Session(sessions.asking(lambda: llm, **options)))
            with http_server(command, stderr=subprocess.DEVNULL) as url:
                ask = sessions.asking_server(functools.partial(post, url), **options)
                kind(server := sessions.Session(ask))
            ratios = (each.n_computed / each.n_new for each in (python, server))
            print(
                "{}: {:.3f}x the new tokens in Python, {:.3f}x in serve".format(
                    kind.__name__, *ratios
                )
            )


def first_token() -> None:
    """In a process of its own."""
    with Llama(shared.granite(), n_ctx=8192, prompt_cache_disk_mib=1024, verbose=False) as llm:
        prompt = sample_tokens(llm, N_PREFIX) + llm.tokenize(f" Question {os.getpid()}?".encode())
        start = time.perf_counter()
        llm(prompt, max_tokens=1)
        print(time.perf_counter() - start)


def restart(folder: str) -> None:
    def seconds() -> float:
        for path in Path(folder).glob("prompts/*") if hasattr(os, "posix_fadvise") else ():
            with path.open("rb") as file:  # so that it really comes from the disk
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return float(subprocess.check_output([sys.executable, __file__, "first_token"]))

    cold, warm = seconds(), statistics.median(seconds() for _ in range(N_RESTARTS))
    print(f"the first token: {cold:.1f} s, and {warm:.2f} s after a restart, {cold / warm:.0f}x")


def search(folder: str) -> None:
    """The entries share their first half. Their texts are recorded without keys and values."""
    with Llama(recurrent_model(folder), n_ctx=256, prompt_cache_mib=256, verbose=False) as llm:
        cache, rng = llm._engine.prompt_cache, np.random.default_rng(0)
        text = rng.integers(256, size=ENTRY_LENGTH, dtype=np.intc)
        for number in range(N_ENTRIES):
            start = ENTRY_LENGTH // 2 + 100 * number
            text[start:] = rng.integers(256, size=ENTRY_LENGTH - start)
            cache.add_checkpoint(Text(0, text, 0), np.zeros(8, np.uint8))
        prompt = Text(0, np.append(text, np.intc(1)), 0)
        assert (found := cache.newest_checkpoint(prompt)) and found[0] == ENTRY_LENGTH
        both = timeit.repeat(
            lambda: (cache.respelled(prompt.tokens), cache.newest_checkpoint(prompt)), number=1
        )
        print(f"finding a prefix among {N_ENTRIES} entries: {statistics.median(both) * 1e3:.2f} ms")


def memory(folder: str) -> None:
    settings = {"n_ctx": 2048, "prompt_cache_mib": 32, "n_threads": 1, "n_threads_batch": 1}
    with Llama(recurrent_model(folder), flash_attn=True, verbose=False, **settings) as llm:  # type: ignore[arg-type]
        text = sessions.Session(sessions.asking(lambda: llm)).text
        chats: list[sessions.Messages] = [[] for _ in range(20)]
        llm(text(1500), max_tokens=4)  # which touches the context and the compute buffers
        before, most = psutil.Process().memory_info().rss, 0
        for turn in range(N_TURNS):
            chat = chats[turn % len(chats)]
            chat[:] = [*chat * (len(chat) < 16), {"role": "user", "content": text(60)}]
            reply = llm.create_chat_completion(chat, max_tokens=8, logit_bias=LETTERS)
            chat.append(dict(reply["choices"][0]["message"]))
            most = max(most, llm._engine.prompt_cache.ram_bytes)
        grown = psutil.Process().memory_info().rss - before
        planned = llm.plan.memory["host"]["prompt cache"]
        print(
            f"{N_TURNS} turns: {most / MIB:.1f} of {planned} MiB; the process grew by {grown / MIB:.1f}"
        )


if sys.argv[1:] == ["first_token"]:
    first_token()
else:
    for part in (computed_tokens, restart, search, memory):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as temporary:
                os.environ["LLAMAHYBRID_CACHE"] = temporary
                part(temporary)

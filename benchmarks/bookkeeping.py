"""Measured: how the work beside the model's grows with ten times the experts, or the conversation."""

import tempfile
import time
import timeit
from functools import partial

import numpy as np

from devtools import synthetic
from devtools.replay import replay
from llamahybrid import Llama
from llamahybrid._drafting.drafter import Ngram
from llamahybrid._drafting.source import Source
from llamahybrid._tools.profiling.routing import Routing

rng = np.random.default_rng(0)
for n_expert in (256, 2560):
    ids = (n_expert * rng.random((40, 1000, 8)) ** 4).astype(np.int32)
    start = time.perf_counter()
    replay(
        Routing(ids, n_expert), resident=0.17, uploads_per_token=8, start=rng.random((40, n_expert))
    )
    print(
        f"the cache's policy, 40 layers of {n_expert} experts: "
        f"{(time.perf_counter() - start) * 1e3:.0f} microseconds a token"
    )

with tempfile.TemporaryDirectory() as folder:
    synthetic.write_model(path := f"{folder}/tiny.gguf", synthetic.Shape("qwen3moe", n_layer=1))
    llm = Llama(path, n_ctx=32768, verbose=False)
    lookup = Ngram(llm._own.visit())
    for length in (3000, 30000):
        llm.input_ids, llm.n_tokens = rng.integers(256, size=length, dtype=np.intc), length
        seconds = min(
            timeit.repeat(
                partial(lookup.propose, Source("ngram", llm._loader.facts), 7, 3), number=100
            )
        )
        print(f"the n-gram search, {length:,} tokens: {seconds * 1e4:.0f} microseconds a token")

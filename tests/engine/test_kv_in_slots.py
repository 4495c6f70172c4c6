"""Experts use the part of the KV cache that the conversation has not reached, and give it back."""

import functools

import numpy as np
import pytest
from support import fixtures
from support.probe import Probe, pass_facts, random_tokens, relative_error

from llamahybrid._native import devices, llama

N_CTX, N_BATCH = 4096, 2048
# Only with flash attention are the cells in use at the start of each tensor. Its KV cache is F16.
COMMON, ROUNDING = {"n_ctx": N_CTX, "n_batch": N_BATCH, "n_ubatch": 512, "flash_attn": True}, 2e-3
CACHE = {"moe_cache_mib": fixtures.PASS_CACHE_MIB}
ON_CPU = {"n_gpu_layers": 0, "op_offload": False, "offload_kqv": False}


def assert_close(found, expected):
    assert all(error < ROUNDING for error in map(relative_error, found, expected))


def memory(llm):
    return llama.llama_get_memory(llm.ctx)


def reply(llm, seed):
    return [llm.decode([token]) for token in random_tokens(8, seed)]


def read(llm, count):
    tokens = random_tokens(count, count)
    return [llm.decode(tokens[at : at + N_BATCH], prompt=True) for at in range(0, count, N_BATCH)]


def fill_empty_and_refill(llm):
    """The logits, and the number of slots after each stage. Replies cross the cells' padding."""
    logits, slots = [], [llm.cache_stats().slots]
    for stage, count in enumerate([252, N_CTX - 268, 20, 1500]):
        if llm.position == N_CTX:
            llama.llama_memory_seq_rm(memory(llm), 0, -1, -1)
            llm.position = 0
        logits += read(llm, count) + reply(llm, stage)
        slots.append(llm.cache_stats().slots)
    return np.concatenate(logits), slots


@functools.cache
def on_the_cpu(path, scenario):
    with Probe(path, **COMMON, **ON_CPU) as llm:
        return scenario(llm)[0]


@pytest.mark.parametrize(
    ("model", "machine", "settings"),
    [
        ("qwen35moe", {"order": "uploads-first"}, {}),
        ("qwen35moe", {"order": "compute-first"}, {"n_ubatch": 32}),
        ("qwen35moe", {"order": "mixed", "events": 0}, {"use_mmap": True}),
        ("gpt-oss", {"order": "mixed"}, {}),
    ],
)
def test_the_cache_shrinks_and_grows_with_the_same_logits(model, machine, settings, tiny, emulate):
    path = tiny(f"{model}-large-experts")
    expected = on_the_cpu(path, fill_empty_and_refill)
    emulate(**machine)
    with Probe(path, **COMMON | CACHE | {"moe_cache_upload_mib": 0}) as frozen:
        n_own = frozen.cache_stats().slots
    with Probe(path, **COMMON | CACHE | settings) as llm:
        found, (empty, short, full, emptied, half) = fill_empty_and_refill(llm)
        assert bool(pass_facts(llm).n_passes) == ("n_ubatch" in settings)
    assert_close(found, expected)
    assert empty >= short > half > full >= 0.95 * n_own - 1
    assert empty > n_own and emptied > half


def test_two_gpus_each_lend_their_own(tiny, emulate):
    path = tiny("qwen3moe-large-experts")
    expected = on_the_cpu(path, shifted)
    emulate(devices=2, order="mixed")
    with Probe(path, **COMMON | CACHE) as llm:
        found, (before, after) = shifted(llm)
    assert_close(found, expected)
    assert before > after


def shifted(llm):
    """A shift rotates every cell, in use or not."""
    before = llm.cache_stats().slots
    logits = read(llm, 100) + reply(llm, 0)
    llama.llama_memory_seq_rm(memory(llm), 0, 10, 30)
    llama.llama_memory_seq_add(memory(llm), 0, 30, -1, -20)
    llm.position -= 20
    return np.concatenate(logits + reply(llm, 1) + reply(llm, 2)), (before, llm.cache_stats().slots)


def test_a_loaded_state_takes_its_cells_back(tiny, emulate, load):
    path, tokens = tiny("qwen35moe-large-experts"), random_tokens(2000)
    kv = {"type_k": llama.GGML_TYPE_F16, "type_v": llama.GGML_TYPE_F16, "logits_all": True}
    source = load(path, **COMMON | ON_CPU | kv)
    source.eval(tokens)
    state = source.save_state()
    source.eval(tokens[:4])
    emulate(order="mixed")
    llm = load(path, **COMMON | CACHE | kv)
    for token in tokens[:24]:  # which fills every slot
        llm.eval([token])
    before = llm.cache_stats().slots
    llm.load_state(state)
    llm.eval(tokens[:4])
    assert relative_error(llm.scores[2000:2004], source.scores[2000:2004]) < ROUNDING
    assert llm.cache_stats().slots < before


def test_it_takes_no_more_vram_than_a_cache_that_borrows_none(tiny, emulate):
    emulate()
    free, planned = [], []
    for settings in ({}, {"moe_cache_upload_mib": 0}):
        with Probe(tiny("qwen35moe-large-experts"), **COMMON | CACHE | settings) as llm:
            gpu = devices.local_gpus()[0]
            free.append(gpu.free_bytes)
            planned.append(llm.plan.memory[gpu.name]["context"])
    assert free[0] >= free[1] and 0 <= planned[1] - planned[0] <= 1

"""A long prompt runs layer by layer, and gives what the ordinary order gives."""

import asyncio
import contextlib
import dataclasses
import functools
import signal
import threading
from itertools import groupby, islice

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.fixtures import IN_PASSES, PASS_CACHE_MIB, ROOMY, write_lora
from support.probe import EXACT, Probe, pass_facts, random_tokens, relative_error

from devtools.synthetic import Shape, write_model
from devtools.timeline import take_timeline
from llamahybrid import DraftConfig
from llamahybrid._engine.runner import Runner
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._native import devices

CPU = {"n_gpu_layers": 0, "op_offload": False, "n_ctx": 512, "draft": None}
QWEN, GPT_OSS = "qwen35moe-large-experts", "gpt-oss-large-experts"
ORDERS = ["uploads-first", "compute-first", "mixed"]
PROMPT = random_tokens(300)
extended = functools.partial(pytest.param, marks=pytest.mark.extended)


def converse(llm):
    """Prompts between replies. The second wants every token's logits."""
    logits = []
    for turn, length in enumerate([200, 70, 101]):
        logits.append(llm.decode(random_tokens(length, turn), prompt=turn != 1))
        logits += [llm.decode([token]) for token in random_tokens(3, turn)]
    return np.concatenate(logits)


@functools.cache
def ordinary(path):
    with Probe(path, **CPU, **EXACT) as llm:
        return converse(llm)


def greedy(llm, prompt, count=6):
    return list(islice(llm.generate(prompt, temp=0), count))


@pytest.mark.parametrize(
    ("model", "machine", "settings"),
    [
        *((QWEN, {"order": order}, {}) for order in ORDERS),
        (QWEN, {"order": "mixed"}, {"use_mmap": True}),
        (QWEN, {"order": "mixed", "devices": 2}, {"moe_cache_mib": 26, "n_cpu_moe": 8}),
        (QWEN, {"order": "mixed"}, {"moe_ram_mib": 5}),
        (GPT_OSS, {"order": "mixed"}, {"swa_full": False}),
        extended(QWEN, {"events": 0}, {}),
        extended(QWEN, {"order": "mixed"}, {"n_cpu_moe": 5}),
        extended(QWEN, {"order": "mixed"}, {"offload_kqv": False}),
        extended(QWEN, {"order": "mixed"}, {"moe_cache_mib": 9.5}),  # no room for whole layers
        extended(QWEN, {"order": "mixed"}, {"use_mmap": False, "moe_pinned_mib": 12}),
        *(
            extended(f"{name}-large-experts", {"order": order}, {})
            for name in ("qwen3moe", "gpt-oss", "merged", "scaled")
            for order in ORDERS
        ),
    ],
)
def test_logits_are_those_of_the_ordinary_order(model, machine, settings, tiny, emulate):
    expected = ordinary(tiny(model))
    emulate(**machine)
    with Probe(tiny(model), **IN_PASSES | settings, **EXACT) as llm:
        assert relative_error(converse(llm), expected) < 1e-5
        assert pass_facts(llm).n_passes >= 3 and llm.cache_stats().hits > 0


@pytest.mark.extended
def test_layers_of_different_types_take_turns_in_the_same_memory(emulate, tmp_path):
    types = {"1.ffn_down_exps.weight": Type.F16, "2.ffn_up_exps.weight": Type.F16}
    write_model(path := tmp_path / "m.gguf", Shape("qwen3moe", 8, expert_width=256, types=types))
    expected = ordinary(path)
    emulate(order="mixed")
    with Probe(path, **IN_PASSES, **EXACT) as llm:
        assert relative_error(converse(llm), expected) < 2e-3
        assert pass_facts(llm).n_passes >= 3


@pytest.mark.extended
def test_a_batch_that_is_too_long_for_one_pass_takes_several(tiny, emulate):
    def run(**settings):
        with Probe(tiny(QWEN), **EXACT | settings | {"n_ctx": 1280, "n_batch": 1280}) as llm:
            found = [llm.decode(random_tokens(1100), prompt=True), llm.decode([1])]
            return np.concatenate(found), pass_facts(llm).n_passes

    expected, _ = run(**CPU)
    emulate(order="mixed")
    found, n_passes = run(**IN_PASSES)
    assert n_passes > 1 and relative_error(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("architecture", "n_ctx", "n_tokens", "n_passes"),
    [
        ("qwen35moe", 6144, 6144, 2),
        ("qwen35moe", 32768, 4096, 1),
        ("gpt-oss", 32768, 2048, 1),  # which has two masks
    ],
)
def test_a_batch_takes_the_fewest_passes_and_each_has_ubatches_to_hide_its_uploads(
    architecture, n_ctx, n_tokens, n_passes, emulate, tmp_path
):
    shape = dataclasses.replace(ROOMY, architecture=architecture, mtp_blocks=0)
    write_model(path := tmp_path / "m.gguf", shape)
    emulate(timeline=1, skip_prompts=1)
    sizes = {"n_ctx": n_ctx, "n_batch": n_tokens, "n_ubatch": 128, "moe_cache_mib": 140}
    with Probe(path, **sizes, flash_attn=True) as llm:
        take_timeline()
        llm.decode(random_tokens(n_tokens), prompt=True)
    routings = [e for e in take_timeline() if e["lane"] == "to-host" and "topk" in e["label"]]
    passes = [
        [each["bytes"] // (4 * shape.n_used) for each in ubatches]
        for label, ubatches in groupby(routings, lambda each: each["label"])
        if "topk-0" in label
    ]
    assert list(map(sum, passes)) == [n_tokens / n_passes] * n_passes and min(map(len, passes)) >= 4


def test_each_expert_crosses_once_and_the_vram_comes_back(tiny, emulate):
    emulate(timeline=1)
    matrix_bytes = read_facts(tiny(QWEN)).expert_bytes[0] // 16 // 3
    with Probe(tiny(QWEN), **IN_PASSES, **EXACT) as llm:
        free = devices.local_gpus()[0].free_bytes
        take_timeline()
        llm.decode(PROMPT, prompt=True)
        sent = [
            each for each in take_timeline() if each["label"].startswith("transit.blk.2.ffn_up")
        ]
        crossed = sum(each["bytes"] for each in sent if each["lane"].startswith("to-device"))
        assert 0 < crossed <= 16 * matrix_bytes
        assert pass_facts(llm).n_passes == 1 and devices.local_gpus()[0].free_bytes == free

        stats = llm.cache_stats()
        n_lent = pass_facts(llm).lent_bytes // (3 * matrix_bytes)
        assert 0 < sum(layer.resident for layer in stats.layers) <= stats.slots - n_lent
        assert stats.device_bytes <= PASS_CACHE_MIB << 20
        for token in PROMPT[:3]:
            llm.decode([token])
        assert sum(layer.resident for layer in llm.cache_stats().layers) == stats.slots


def test_without_a_gpu_each_expert_is_read_from_disk_once(tiny):
    def read(**sizes):
        with Probe(tiny(QWEN), moe_ram_mib=4, n_ubatch=32, **sizes, **CPU, **EXACT) as llm:
            llm.eval(PROMPT)
            return llm._engine.runner.logits(-1).copy(), llm.cache_stats().disk_reads

    (found, n_reads), (expected, n_ordinary_reads) = read(), read(n_batch=32)
    assert n_reads <= 8 * 16 < n_ordinary_reads / 4
    assert relative_error(found, expected) < 1e-6


@pytest.mark.parametrize(
    ("model", "settings"), [(QWEN, {}), extended(GPT_OSS, {"swa_full": False})]
)
def test_checkpoints_are_taken_inside_one_pass(model, settings, load, emulate):
    edited = PROMPT[:270] + random_tokens(9, 1)
    expected = greedy(load(model, **CPU), edited)
    emulate(order="mixed")
    llm = load(model, draft=None, **IN_PASSES, **settings)
    greedy(llm, PROMPT, 1)
    assert pass_facts(llm).n_passes == 1
    with batches_of(llm) as sizes:
        assert greedy(llm, edited) == expected
    assert sum(sizes) < 40


@contextlib.contextmanager
def batches_of(llm):
    runner, sizes = llm._engine.runner, []
    runner.decode = lambda entries, *rest: (
        sizes.append(len(entries)),
        Runner.decode(runner, entries, *rest),
    )
    yield sizes
    del runner.decode


def test_the_mtp_block_gets_every_tokens_state(load, emulate):
    draft = DraftConfig("mtp", n_max=3, adaptive=False, mtp_min_output_tokens=None)

    def run(**settings):
        llm = load("mtp-large-experts", draft=draft, **settings)
        tokens = greedy(llm, PROMPT, 12)
        return tokens, llm._drafters.own.proposers[0].states.get(0, len(PROMPT)), pass_facts(llm)

    expected, expected_states, _ = run(n_gpu_layers=0, n_ctx=512)
    emulate(order="mixed")
    tokens, states, facts = run(**IN_PASSES)
    assert tokens == expected and facts.n_passes == 1
    assert relative_error(states, expected_states) < 1e-5


@pytest.mark.parametrize("model", [QWEN, extended("qwen3moe-large-experts")])
def test_prompts_of_several_calls_share_a_pass(model, load, emulate):
    prompts = [random_tokens(length, seed) for seed, length in enumerate([90, 90, 130])]
    options = {"max_tokens": 4, "temperature": 0}
    alone = load(model, **CPU)
    expected = [alone(prompt, **options)["choices"] for prompt in prompts]
    emulate(order="mixed")
    llm = load(model, draft=None, n_parallel=3, **IN_PASSES)
    assert [each["choices"] for each in llm.create_completions(prompts, **options)] == expected
    assert pass_facts(llm).n_passes


def press_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job may ignore it
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def at_step(monkeypatch, number, action):
    """Yields the shares of a batch that are done, at each step of a pass."""
    shares = []

    def note(runner, share):
        shares.append(share)
        vars(runner)["_share"] = share
        if len(shares) == number:
            action()

    with monkeypatch.context() as patch:
        patch.setattr(
            Runner,
            "share_done",
            property(lambda it: vars(it).get("_share", 0), note),
            raising=False,
        )
        yield shares


@pytest.mark.parametrize(
    ("model", "settings"),
    [(QWEN, {}), extended(GPT_OSS, {"swa_full": False}), extended("qwen3moe-large-experts", {})],
)
def test_ctrl_c_stops_a_pass_and_leaves_the_prefix_whole(
    model, settings, load, emulate, monkeypatch
):
    expected = greedy(load(model, **CPU), PROMPT)
    emulate(order="mixed")
    llm = load(model, draft=None, **IN_PASSES, **settings)
    llm.eval(PROMPT[:140])
    with (
        at_step(monkeypatch, 12, press_ctrl_c) as shares,
        pytest.raises(KeyboardInterrupt),
    ):
        llm.eval(PROMPT[140:])
    assert 0 < max(shares) < 1 and len(shares) == 13 and llm.n_tokens == 140
    with batches_of(llm) as sizes:
        assert greedy(llm, PROMPT) == expected
    assert sizes[0] == 160


def test_a_cancelled_call_stops_its_pass_which_has_shown_progress(load, emulate, monkeypatch):
    expected = greedy(load(QWEN, **CPU), PROMPT)
    emulate()
    llm = load(QWEN, draft=None, **IN_PASSES)
    progress, is_cancelled = [], threading.Event()

    async def call():
        loop = asyncio.get_running_loop()

        def cancel():
            loop.call_soon_threadsafe(task.cancel)
            assert is_cancelled.wait(60)

        with at_step(monkeypatch, 30, cancel) as shares:
            task = asyncio.ensure_future(
                llm.acreate_completion(
                    PROMPT, prompt_progress=lambda *counts: progress.append(counts)
                )
            )
            with pytest.raises(asyncio.CancelledError):
                await task
            is_cancelled.set()
            with llm._engine.lock.hold():
                return shares

    assert len(asyncio.run(call())) == 31
    assert 0 < progress[-1][0] < progress[-1][1] == len(PROMPT)
    assert greedy(llm, PROMPT) == expected


def test_what_cannot_run_in_passes_runs_in_the_ordinary_order(tiny, emulate, tmp_path):
    emulate()
    matrices = {"blk.1.ffn_up_exps.weight": (16, 256, 64)}
    lora = str(write_lora(tmp_path / "lora.gguf", "qwen35moe", matrices))
    with pytest.warns(RuntimeWarning, match="a LoRA adapts its experts"):
        llm = Probe(tiny(QWEN), lora_path=lora, **IN_PASSES)
    with llm:
        assert not pass_facts(llm).are_possible
    for settings in ({"moe_cache_mib": 3}, {"moe_cache_upload_mib": 0}, {"n_batch": 32}):
        with Probe(tiny(QWEN), **IN_PASSES | settings) as llm:
            assert not pass_facts(llm).are_possible

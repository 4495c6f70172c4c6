"""Memory stays flat, and uploads in flight survive a close or a cancel."""

import gc
import subprocess
import sys

import psutil
import pytest
from support import ROOT
from support.probe import random_tokens

from llamahybrid import DraftConfig, Llama
from llamahybrid._native import devices

ENDLESS = {"logit_bias": {256: -1e9, 258: -1e9}, "temperature": 1.5}


def swapping(path, **more):
    draft = DraftConfig(adaptive=False, n_max=2)
    return Llama(
        path,
        **more,
        verbose=False,
        n_ctx=512,
        moe_cache_mib=0.6,
        moe_cache_upload_mib=1,
        draft=draft,
    )


def held():
    gc.collect()
    process = psutil.Process()
    return (
        process.memory_info().rss / 2**20,
        process.num_threads(),
        devices.local_gpus()[0].free_bytes,
    )


def assert_flat(before, after):
    print(f"resident MiB: {before[0]:.1f}, then {after[0]:.1f}")
    # A save has a thread.
    assert after[0] - before[0] < 8 and after[1] <= before[1] + 1 and after[2] == before[2]


def assert_generating_is_flat(path, n_tokens):
    with swapping(path, prompt_cache_mib=1) as llm:  # which the first replies fill
        for number in range(-2, n_tokens // 250):
            if number == 0:
                before, uploaded = held(), llm.cache_stats().uploaded_bytes
            llm(random_tokens(40, number + 2), max_tokens=250, seed=number + 2, **ENDLESS)
        assert_flat(before, held())
        assert (
            llm.cache_stats().uploaded_bytes > uploaded and llm.draft_stats().steps > n_tokens / 2
        )


@pytest.mark.parametrize("n_tokens", [1250, pytest.param(50_000, marks=pytest.mark.extended)])
def test_generating_leaves_memory_flat(n_tokens, tiny, emulate):
    """In a new process, as the resident size of a heap that other tests have used drifts by megabytes."""
    emulate()
    code = "import sys; from engine.test_endurance import assert_generating_is_flat as check\n"
    code += "check(sys.argv[1], int(sys.argv[2]))"
    command = [sys.executable, "-c", code, tiny("mtp"), str(n_tokens)]
    subprocess.run(command, cwd=ROOT / "tests", check=True)


@pytest.mark.parametrize("n_cycles", [20, pytest.param(100, marks=pytest.mark.extended)])
def test_loading_and_closing_leaves_memory_flat(n_cycles, tiny, emulate):
    emulate()
    for number in range(-5, n_cycles):
        if number == 0:
            before = held()
        with swapping(tiny("mtp")) as llm:
            llm("abc", max_tokens=20, **ENDLESS)
    assert_flat(before, held())


@pytest.mark.parametrize("order", ["uploads-first", "compute-first", "mixed"])
def test_a_close_or_a_cancel_with_uploads_in_flight(order, load, emulate):
    emulate(order=order)
    expected = load("mtp", draft=None)("abc", max_tokens=20, temperature=0)["choices"]
    for closing in (True, False):
        llm = load("mtp", moe_cache_mib=0.6, moe_cache_profile=False)
        stream, uploaded = llm("x", max_tokens=200, stream=True, seed=1, **ENDLESS), []
        while len(uploaded) < 2 or uploaded[-1] == uploaded[-2]:  # until this step has begun some
            next(stream)
            uploaded.append(llm.cache_stats().uploaded_bytes)
        if closing:
            llm.close()
            with pytest.raises(RuntimeError, match="closed"):
                list(stream)
        else:
            stream.close()
            assert llm("abc", max_tokens=20, temperature=0)["choices"] == expected

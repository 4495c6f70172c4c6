"""On CUDA's kernels, the hybrid cache gives the CPU's logits within rounding."""

import concurrent.futures
import functools
import json
import os
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import ROOT, fixtures
from support.probe import EXACT, Probe, mean_kl, pass_facts, random_tokens, relative_error
from support.processes import LLAMAHYBRID, complete, http_server, metrics, run_python

from devtools.synthetic import Shape, write_model
from llamahybrid import DraftConfig

pytestmark = pytest.mark.cuda

CPU = {"n_gpu_layers": 0, "op_offload": False, "offload_kqv": False}
# On both sides of every threshold at which CUDA changes its kernels.
SIZES = [64, *[1] * 6, 2, 3, 4, 8, 9, 16, 24, 25, 31, 40, 1]


def logits(path, **arguments):
    with Probe(path, **EXACT | arguments) as llm:
        found = [llm.decode(random_tokens(size, seed)) for seed, size in enumerate(SIZES)]
        return np.concatenate(found), llm.cache_stats()


@functools.cache
def logits_of_the_cpu(path):
    return logits(path, **CPU)[0]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        *((model, {}) for model in ["qwen35moe", "qwen3moe", "gpt-oss", "merged", "scaled"]),
        ("qwen35moe", {"use_mmap": True}),
        ("qwen35moe", {"op_offload": False}),
        ("qwen35moe", {"moe_cache_mib": 0.35}),  # too few slots to lend
        ("qwen35moe", {"moe_cache_upload_mib": 0}),
        ("qwen35moe", {"moe_ram_mib": 0.7}),
    ],
)
def test_decoding_and_prompts(model, settings, tiny, tmp_path):
    profile = fixtures.random_profile(tmp_path / "start.moeprof")
    cache = {"moe_cache_mib": 0.7, "moe_cache_profile": profile}
    found, stats = logits(tiny(model), **cache | settings)
    assert relative_error(found, logits_of_the_cpu(tiny(model))) < 1e-5
    assert stats.hits and stats.misses and bool(stats.disk_bytes) == ("moe_ram_mib" in settings)


def long_prompts(path, **arguments):
    with Probe(path, **EXACT | arguments) as llm:
        found = [
            llm.decode(random_tokens(size, size), prompt=size != 40) for size in (100, 1, 40, 1, 3)
        ]
        return np.concatenate(found), pass_facts(llm).n_passes


@pytest.mark.parametrize(
    ("model", "settings"),
    [("qwen35moe", {}), ("qwen35moe", {"use_mmap": True}), ("gpt-oss", {"swa_full": False})],
)
def test_prompts_that_run_layer_by_layer(model, settings, tiny):
    path = tiny(f"{model}-large-experts")
    found, n_passes = long_prompts(path, **fixtures.IN_PASSES, **settings)
    assert relative_error(found, long_prompts(path, **CPU)[0]) < 1e-5 and n_passes == 2


def test_a_pass_leaves_no_stray_bytes_where_cuda_reads_past_an_expert(tmp_path):
    types = {"exps.weight": Type.MXFP4}
    shape = Shape("qwen3moe", 8, width=288, expert_width=288, n_expert=32, types=types)
    write_model(path := tmp_path / "model.gguf", shape)
    found, n_passes = long_prompts(path, **fixtures.IN_PASSES | {"moe_cache_mib": 20})
    assert relative_error(found, long_prompts(path, **CPU)[0]) < 0.1 and n_passes == 2


def test_no_key_or_value_lies_where_cuda_reads_past_an_expert(tmp_path):
    sizes = {"width": 288, "expert_width": 288, "head_size": 64}
    shape = Shape("qwen3moe", 3, n_expert=128, types={"exps.weight": Type.MXFP4}, **sizes)
    write_model(path := tmp_path / "model.gguf", shape)

    def run(**arguments):
        with Probe(path, n_ctx=1024, flash_attn=True, **arguments) as llm:
            found, slots = [], []
            for size in (40, 1, 2, 210, 3, 1, 1):
                found.append(llm.decode(random_tokens(size, size), prompt=True))
                slots.append(llm.cache_stats().slots)
            return np.concatenate(found), slots

    found, slots = run(moe_cache_mib=path.stat().st_size / 2**20 / 2)
    assert relative_error(found, run(**CPU)[0]) < 0.1 and slots[0] > slots[-1]


def test_work_that_runs_at_once_gives_the_same_bits(tiny, monkeypatch):
    late = logits(tiny("qwen35moe"), moe_cache_mib=0.7)[0]
    monkeypatch.setenv("CUDA_ON_CPU", "exact,eager")
    assert np.array_equal(logits(tiny("qwen35moe"), moe_cache_mib=0.7)[0], late)


@pytest.mark.parametrize(
    ("up", "down", "width"),
    [
        (Type.Q4_K, Type.Q5_K, 512),
        (Type.Q8_0, Type.Q6_K, 512),
        (Type.IQ3_S, Type.IQ4_XS, 512),
        (Type.MXFP4, Type.MXFP4, 288),  # CUDA reads past the end of such a row
        (Type.F16, Type.F16, 256),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_quantised_experts_are_as_close_to_the_cpu_as_without_a_cache(up, down, width, tmp_path):
    """In the first layer, as later ones magnify the rounding of their inputs to 8 bits."""
    types = {"down_exps.weight": down, "exps.weight": up}
    shape = Shape("qwen3moe", 2, width=width, expert_width=width, n_expert=8, types=types)
    write_model(path := tmp_path / "model.gguf", shape)
    slot_mib = path.stat().st_size / 2**20 / 16

    def first_layer(**arguments):
        with Probe(path, watch="ffn_moe_out-0", **EXACT | arguments) as llm:
            for size in [1, 1, 3, 12, 30, 40, 12, 1]:
                llm.decode(random_tokens(size, size))
                yield llm.values["ffn_moe_out-0"]
            stats = llm.cache_stats()
            assert "moe_cache_mib" not in arguments or (stats.hits and stats.misses)

    runs = (
        first_layer(**CPU),
        first_layer(n_gpu_layers=-1),
        first_layer(moe_cache_mib=14 * slot_mib),
    )
    for expected, uncached, cached in zip(*map(list, runs), strict=True):
        assert relative_error(cached, expected) < 1.5 * relative_error(uncached, expected) < 0.05


def test_granite(granite, monkeypatch):
    monkeypatch.delenv("CUDA_ON_CPU")
    text = (
        b"Paris is the capital of France. It lies on the Seine, and two million people live there, "
        * 2
    )

    def run(**arguments):
        with Probe(granite, flash_attn=True, **arguments) as llm:
            tokens = llm.tokenize(text)
            batches = [tokens[:34], *([token] for token in tokens[34:40])]
            return np.concatenate([llm.decode(batch) for batch in batches]), llm.cache_stats()

    found, stats = run(moe_cache_mib=200)
    assert mean_kl(found, run(**CPU)[0]) < 0.02  # one expert fewer gives several times this
    assert stats.hits and stats.misses


def test_mtp_drafts_change_no_token(load):
    prompt, arguments = random_tokens(40), {"max_tokens": 24, "temperature": 0}
    expected = load("mtp", draft=None, **CPU)(prompt, **arguments)["choices"]
    draft = DraftConfig("mtp", n_max=3, adaptive=False, mtp_min_output_tokens=None)
    llm = load("mtp", draft=draft, moe_cache_mib=0.7)
    assert llm(prompt, **arguments)["choices"] == expected
    assert llm.draft_stats().steps and llm.cache_stats().hits


def test_the_server_answers_three_at_once(tiny, load):
    prompts = [random_tokens(length, length) for length in (6, 40, 70)]
    llm = load("qwen35moe", **CPU)
    expected = [list(islice(llm.generate(prompt, temp=0), 12)) for prompt in prompts]
    flags = (
        "--moe-cache-hybrid --moe-cache-mib 0.7 -c 1024 -np 3 -ctk f32 -ctv f32 -fa off --metrics"
    )
    with (
        http_server([*LLAMAHYBRID, "serve", "-m", tiny("qwen35moe"), *flags.split()]) as url,
        concurrent.futures.ThreadPoolExecutor(3) as threads,
    ):
        request = {"n_predict": 12, "temperature": 0, "return_tokens": True}
        replies = threads.map(lambda prompt: complete(url, prompt=prompt, **request), prompts)
        assert [reply["tokens"] for reply in replies] == expected
        assert metrics(url)["moe_cache_hits_total"] > 0


def test_a_missing_wait_would_show(tiny):
    code = """
import sys
from llamahybrid import Llama
print(Llama(sys.argv[1], moe_cache_mib=0.7, verbose=False)("Hello", max_tokens=16, temperature=0)["choices"])
"""
    right, without_waits = (
        run_python(code, tiny("qwen35moe"), env=os.environ | {"CUDA_ON_CPU": options})
        for options in ("", "drop-event-waits")
    )
    assert right.returncode == 0, right.stderr
    assert without_waits.stdout != right.stdout


@pytest.mark.parametrize(("step", "verdict"), [("check", "passed"), ("graphs", "graphs_in_use")])
def test_gpu_check_passes(step, verdict, tiny):
    variables = {
        "CUDA_ON_CPU": "",  # a card's own rounding
        "GGML_CUDA_GRAPH_DEBUG": "1",
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT), str(ROOT / "tests")]),
    }
    command = [sys.executable, ROOT / "scripts/on_gpu.py", step, tiny("mixed-types"), "6", "8192"]
    assert json.loads(subprocess.check_output(command, env=os.environ | variables))[verdict]

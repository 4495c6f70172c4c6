"""What runs when, read from the emulated device's timeline and from the graph."""

import dataclasses
import itertools

import pytest
from gguf import GGMLQuantizationType as Type
from support import fixtures
from support.probe import Probe, random_tokens

from devtools.synthetic import write_model
from devtools.timeline import take_timeline
from llamahybrid import DraftConfig
from llamahybrid._native import devices

N_LAYERS = 4
BUDGET_MIB = 2.5 * fixtures.EXPERT_BYTES / 2**20


def lane(timeline, name, label=""):
    return [entry for entry in timeline if entry["lane"] == name and label in entry["label"]]


@pytest.fixture
def steps(tiny, emulate):
    """The timeline of each token of a reply whose routing keeps changing."""
    emulate(timeline=1, kernel_us=20)  # slow kernels, or these tiny layers would be over at once
    with Probe(tiny("qwen35moe"), moe_cache_mib=0.7, moe_cache_upload_mib=BUDGET_MIB) as llm:
        llm.decode(random_tokens(40), prompt=True)
        llm.decode([1])
        take_timeline()
        timelines = []
        for token in random_tokens(6):
            for _ in range(8):
                llm.decode([token])
                timelines.append(take_timeline())
        return timelines


def test_the_cpu_starts_its_misses_while_the_device_runs_its_hits(steps):
    for step in steps:
        misses, hits = lane(step, "cpu", "ffn_moe_misses"), lane(step, "kernels", "ffn_moe_slots")
        assert len(hits) == N_LAYERS
        overlaps = [
            any(c["start_ns"] < d["end_ns"] and d["start_ns"] < c["end_ns"] for d in hits)
            for c in misses
        ]
        assert all(overlaps)


def test_a_layer_blocks_once(steps):
    assert sum(len(lane(step, "cpu", "ffn_moe_misses")) for step in steps) > len(steps)
    for step in steps:
        for before, after in itertools.pairwise(lane(step, "to-host", "operands")):
            waits = [w for w in lane(step, "wait") if w["end_ns"] > w["start_ns"]]
            assert sum(before["end_ns"] < w["start_ns"] <= after["end_ns"] for w in waits) <= 1


def test_a_layer_makes_one_copy_each_way(steps):
    for step in steps:
        assert len(lane(step, "to-host", "operands")) == len(lane(step, "to-host")) - 1 == N_LAYERS
        assert len(lane(step, "to-device", "ffn_moe_misses")) == N_LAYERS


def test_no_thread_wakes_when_nothing_misses(tiny, emulate, tmp_path):
    emulate(timeline=1)
    profile = fixtures.random_profile(tmp_path / "all.moeprof")
    with Probe(tiny("qwen35moe"), moe_cache_mib=4, moe_cache_profile=profile) as llm:
        llm.decode([1])
        assert llm.cache_stats().hit_rate == 1
        assert not lane(take_timeline(), "cpu", "ffn_moe_misses")


def test_experts_travel_in_the_background_and_within_the_budget(steps):
    assert not [copy for step in steps for copy in lane(step, "to-device", "bank")]
    assert not [copy for step in steps for copy in lane(step, "to-device", "exps")]
    uploads = [lane(step, "to-device-background") for step in steps]
    busiest = max(uploads, key=lambda copies: sum(copy["bytes"] for copy in copies))
    assert sum(copy["bytes"] for copy in busiest) == 2 * fixtures.EXPERT_BYTES
    step = steps[uploads.index(busiest)]
    assert busiest[-1]["start_ns"] > lane(step, "to-host", "operands")[1]["end_ns"]  # in shares


def test_a_prompts_experts_are_not_copied_from_pageable_memory(tiny, emulate):
    emulate(timeline=1)
    blocked = {}
    for name, placement in {
        "split": {"n_cpu_moe": 4},
        "hybrid": {"moe_cache_mib": 6, "use_mmap": True},
    }.items():
        with Probe(tiny("mixed-types"), **placement) as llm:
            take_timeline()
            llm.decode(random_tokens(40), prompt=True)
            timeline = take_timeline()
        assert lane(timeline, "to-device", "exps")
        blocked[name] = len(lane(timeline, "wait", "pageable"))
    assert blocked["hybrid"] <= N_LAYERS < blocked["split"] - N_LAYERS  # each layer reads its ids


@pytest.mark.parametrize("ggml_offloads_from", ["", "512"])
def test_prefill_offload_keeps_pcie_and_the_cpu_busy(
    ggml_offloads_from, tiny, emulate, monkeypatch
):
    monkeypatch.setenv("GGML_OP_OFFLOAD_MIN_BATCH", ggml_offloads_from)
    emulate(timeline=1, link_gbps=0.05)  # or these tiny experts would be across at once
    with Probe(tiny("qwen3moe"), moe_cache_mib=0.7) as llm:
        take_timeline()
        llm.decode(random_tokens(64), prompt=True)
        timeline, stats = take_timeline(), llm.cache_stats()
    copies, misses = (
        lane(timeline, "to-device-background", "bank"),
        lane(timeline, "cpu", "ffn_moe_misses"),
    )
    assert len(misses) == N_LAYERS and all(op["bytes"] for op in misses)
    for op in misses[:-1]:
        assert any(c["start_ns"] < op["end_ns"] and op["start_ns"] < c["end_ns"] for c in copies)
    assert not lane(timeline, "to-device", "exps")  # llama.cpp's staging
    assert sum(copy["bytes"] for copy in copies) == stats.uploaded_bytes


def test_a_new_batch_size_is_slow_twice(tiny, emulate):
    emulate(launch_us=10_000)
    with Probe(tiny("qwen3moe"), n_gpu_layers=-1) as llm:
        times = [devices.now()]
        for _ in range(4):
            llm.decode([1, 2])
            times.append(devices.now())
    assert [b - a > 0.2 for a, b in itertools.pairwise(times)] == [True, True, False, False]


@pytest.mark.parametrize("model", ["qwen35moe", "qwen3moe", "gpt-oss"])
def test_the_cache_adds_only_its_lookup_and_its_sum_to_the_kernels(model, emulate, tmp_path):
    shape = dataclasses.replace(fixtures.SHAPES[model], types={"exps.weight": Type.Q8_0})
    write_model(path := tmp_path / "model.gguf", shape)
    emulate(timeline=1)
    counts = []
    for placement in [{"n_gpu_layers": -1}, {"moe_cache_mib": 0.3}]:
        with Probe(path, **placement) as llm:
            take_timeline()
            llm.decode([1])
            counts.append(sum(entry["kernels"] for entry in take_timeline()))
    assert counts[0] < counts[1] <= counts[0] + 2 * N_LAYERS


def ops_between(nodes, first, last):
    names = [name for name, _ in nodes]
    return [op for _, op in nodes[names.index(first) : names.index(last) + 1]]


@pytest.mark.parametrize("model", ["qwen35moe", "qwen3moe", "gpt-oss"])
def test_the_runs_of_nodes_that_backends_fuse_are_unbroken(model, tiny, emulate):
    emulate()
    graphs = []
    for placement in [{"n_gpu_layers": -1}, {"moe_cache_mib": 0.7}]:
        with Probe(tiny(model), watch="nothing", **placement) as llm:
            llm.decode([1])
            graphs.append(llm.nodes)
    stock, hybrid = (" ".join(op for _, op in graph) for graph in graphs)

    # With the views, as CUDA fuses only adjacent nodes.
    router = ops_between(graphs[0], "ffn_moe_logits-1", "ffn_moe_weights-1")
    experts = ops_between(graphs[0], "ffn_moe_gate-1", "ffn_moe_out-1")
    for run in map(" ".join, (router, experts)):
        assert hybrid.count(run) >= stock.count(run) >= N_LAYERS - 1


def test_the_shared_expert_is_queued_before_the_cpu_starts(tiny, emulate):
    emulate()
    with Probe(tiny("qwen35moe"), watch="nothing", moe_cache_mib=0.7) as llm:
        llm.decode([1])
        names = [name for name, _ in llm.nodes]
    for layer in range(N_LAYERS):
        assert names.index(f"ffn_shexp_gated-{layer}") < names.index(f"ffn_moe_misses-{layer}")


def test_the_next_layers_states_are_gathered_before_the_cpu_starts(tiny, emulate):
    emulate()
    with Probe(tiny("qwen35moe"), watch="nothing", moe_cache_mib=0.7) as llm:
        llm.decode([1])
    assert ops_between(llm.nodes, "ffn_shexp_gated-0", "ffn_moe_misses-0").count("GET_ROWS") == 2


def test_no_input_of_a_token_or_a_draft_is_waited_for(tiny, emulate, load):
    emulate(timeline=1)
    draft = DraftConfig("mtp", n_max=2, adaptive=False, mtp_min_output_tokens=None)
    tokens = load("mtp", draft=draft, moe_cache_mib=0.7).generate([1, 2, 3], temp=0)
    list(itertools.islice(tokens, 4))
    take_timeline()
    list(itertools.islice(tokens, 4))
    timeline = take_timeline()
    blocking = {wait["start_ns"] for wait in lane(timeline, "wait") if wait["label"] == "copy"}
    for name in ("input_embed", "inp_pos", "mtp_h_input"):
        copies = lane(timeline, "to-device", name)
        assert copies and not blocking & {copy["start_ns"] for copy in copies}

"""What runs when, read from the emulated device's timeline and from the graph."""

import itertools

import pytest
from support import fixtures
from support.probe import Probe, random_tokens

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
        devices.take_timeline()
        timelines = []
        for token in random_tokens(6):
            for _ in range(8):
                llm.decode([token])
                timelines.append(devices.take_timeline())
        return timelines


def test_the_cpu_starts_its_misses_while_the_device_runs_its_hits(steps):
    for step in steps:
        misses, hits = lane(step, "cpu", "ffn_moe_misses"), lane(step, "kernels", "ffn_moe_slots")
        assert len(misses) == len(hits) == N_LAYERS
        overlaps = [
            c["start_ns"] < d["end_ns"] and d["start_ns"] < c["end_ns"]
            for c, d in zip(misses, hits, strict=True)
        ]
        assert sum(overlaps) >= N_LAYERS - 1  # the host's time is measured, so it can hiccup


def test_a_layer_blocks_once(steps):
    for step in steps:
        misses = lane(step, "cpu", "ffn_moe_misses")
        for before, after in itertools.pairwise(misses):
            waits = [
                w
                for w in lane(step, "wait")
                if before["end_ns"] <= w["start_ns"] <= after["start_ns"]
            ]
            assert len(waits) == 1


def test_experts_travel_in_the_background_and_within_the_budget(steps):
    assert not [copy for step in steps for copy in lane(step, "to-device", "bank")]
    assert not [copy for step in steps for copy in lane(step, "to-device", "exps")]
    uploaded = [sum(copy["bytes"] for copy in lane(step, "to-device-background")) for step in steps]
    assert max(uploaded) == 2 * fixtures.EXPERT_BYTES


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
            graphs.append([node for node in llm.nodes if node[1] not in ("VIEW", "RESHAPE")])
    stock, hybrid = ([op for _, op in graph] for graph in graphs)

    router = ops_between(graphs[1], "ffn_moe_logits-1", "ffn_moe_slots-1")[:-1]
    start = [name for name, _ in graphs[0]].index("ffn_moe_logits-1")
    experts = ops_between(graphs[0], "ffn_moe_logits-1", "ffn_moe_out-1")[len(router) :]
    assert router == stock[start : start + len(router)]
    assert experts[0] == "MUL_MAT_ID"
    after_lookup = [name for name, _ in graphs[1]].index("ffn_moe_slots-1") + 1
    assert hybrid[after_lookup : after_lookup + len(experts)] == experts


def test_the_shared_expert_is_queued_before_the_cpu_starts(tiny, emulate):
    emulate()
    with Probe(tiny("qwen35moe"), watch="nothing", moe_cache_mib=0.7) as llm:
        llm.decode([1])
        names = [name for name, _ in llm.nodes]
    for layer in range(N_LAYERS):
        assert names.index(f"ffn_shexp_gated-{layer}") < names.index(f"ffn_moe_misses-{layer}")

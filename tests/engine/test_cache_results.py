"""The hybrid cache never changes what a model computes."""

import functools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import fixtures
from support.probe import EXACT, Probe, random_tokens, relative_error

from devtools.synthetic import Shape, write_model
from llamahybrid import Profile

# A run of one token sends all its counts to a few experts: the next batch has uploads in flight.
BATCHES = [batch for size in range(1, 32) for batch in ([size] * 31, random_tokens(size, size))]
ORDERS = ["uploads-first", "compute-first", "mixed"]


def cache_in_state(state, folder):
    profile = fixtures.random_profile(folder / "start.moeprof")
    return {
        "empty": {"moe_cache_mib": 0.7, "moe_cache_upload_mib": 0},
        "partly": {"moe_cache_mib": 0.7, "moe_cache_upload_mib": 0, "moe_cache_profile": profile},
        "full": {"moe_cache_mib": 4, "moe_cache_profile": profile},
        "swapping": {"moe_cache_mib": 0.5},
    }[state]


@functools.cache
def uncached(path):
    """For each batch: the logits, and the output of each MoE layer."""
    with Probe(path, watch="ffn_moe_out", n_gpu_layers=0, offload_kqv=False, **EXACT) as llm:
        return [(llm.decode(batch), llm.values) for batch in BATCHES]


def assert_same_logits(llm, expected, tolerance=1e-5):
    for batch, (logits, _) in zip(BATCHES, expected, strict=True):
        assert relative_error(llm.decode(batch), logits) < tolerance


@pytest.mark.parametrize("state", ["empty", "partly", "full", "swapping"])
@pytest.mark.parametrize("model", ["qwen35moe", "qwen3moe", "gpt-oss", "merged", "scaled"])
def test_each_layer_matches_the_uncached_one(model, state, tiny, emulate, tmp_path):
    expected = uncached(tiny(model))
    emulate()
    with Probe(tiny(model), watch="ffn_moe_out", **EXACT, **cache_in_state(state, tmp_path)) as llm:
        uploaded = [llm.cache_stats().uploaded_bytes]
        for batch, (_, layers) in zip(BATCHES, expected, strict=True):
            llm.decode(batch)
            uploaded.append(llm.cache_stats().uploaded_bytes)
            assert len(layers) == 4
            for name, values in layers.items():
                assert relative_error(llm.values[name], values) < 1e-5, (name, len(batch))
        stats = llm.cache_stats()
    assert (stats.hits > 0, stats.misses > 0) == (state != "empty", state != "full")
    assert all(np.diff(uploaded)[1::2]) if state == "swapping" else not any(np.diff(uploaded))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("model", ["qwen35moe", "qwen3moe", "gpt-oss"])
def test_logits_survive_a_hostile_order_of_streams(model, order, tiny, emulate):
    expected = uncached(tiny(model))
    emulate(order=order)
    with Probe(tiny(model), moe_cache_mib=0.7, **EXACT) as llm:
        assert_same_logits(llm, expected)


@pytest.mark.parametrize("with_profile", [False, True])
def test_a_cache_that_is_filled_at_the_load_gives_the_same_logits(
    with_profile, large, emulate, known_rates, tmp_path
):
    """Only a cache of 64 MiB or more is. A profile's experts take their slots first."""
    path, batches, expected = large
    scores = np.zeros((4, 32))
    scores[2:, ::3] = 1
    Profile(scores).save(profile := tmp_path / "start.moeprof")
    emulate(order="mixed")
    with Probe(path, moe_cache_mib=64, moe_cache_profile=with_profile and profile, **EXACT) as llm:
        stats = llm.cache_stats()
        resident = [layer.resident for layer in stats.layers]
        assert sum(resident) == stats.slots < scores.size and resident[0] == 32
        assert resident[3] == 11 * with_profile
        for batch, logits in zip(batches, expected, strict=True):
            assert relative_error(llm.decode(batch), logits) < 1e-5


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A model with 96 MiB of experts, some batches, and their logits without a cache."""
    path = tmp_path_factory.mktemp("large") / "model.gguf"
    write_model(path, Shape("qwen3moe", width=256, n_expert=32, expert_width=256))
    batches = [random_tokens(size, size) for size in (31, 1, 1, 64, 1, 5)]
    with Probe(path, n_gpu_layers=0, offload_kqv=False, **EXACT) as llm:
        return path, batches, [llm.decode(batch) for batch in batches]


@pytest.mark.parametrize("order", ORDERS)
def test_batches_may_follow_each_other_without_a_wait(order, tiny, emulate):
    expected = uncached(tiny("qwen35moe"))
    emulate(order=order)
    sizes = {"n_batch": 1536, "n_ubatch": 16}
    with Probe(tiny("qwen35moe"), moe_cache_mib=0.3, **sizes, **EXACT) as llm:
        found = llm.decode([token for batch in BATCHES for token in batch])
    assert relative_error(found, np.concatenate([logits for logits, _ in expected])) < 1e-5


def test_logits_are_the_same_bits_with_and_without_overlap(tiny, emulate):
    runs = []
    for machine in [{"events": 0}, *({"order": order} for order in ORDERS)]:
        emulate(**machine)
        with Probe(tiny("qwen35moe"), moe_cache_mib=0.7) as llm:
            runs.append(
                (np.concatenate([llm.decode(b) for b in BATCHES]).tobytes(), llm.cache_stats())
            )
    assert runs[0][1].hits > 0
    assert all(run == runs[0] for run in runs)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("model", ["qwen35moe", "gpt-oss"])
@pytest.mark.parametrize(
    ("machine", "settings"),
    [
        ({}, {}),
        ({}, {"use_mmap": True}),
        ({}, {"moe_cache_mib": 0.35}),  # too few slots to lend
        ({"events": 0}, {}),
        ({"devices": 2}, {"moe_cache_mib": 1.4}),
    ],
)
def test_long_prompts_between_replies(machine, settings, model, order, tiny, emulate):
    def converse(llm):
        logits = []
        for turn, length in enumerate([150, 33, 200]):
            logits.append(llm.decode(random_tokens(length, turn), prompt=True))
            logits += [llm.decode([token]) for token in random_tokens(6, turn)]
        return np.concatenate(logits)

    with Probe(tiny(model), n_ubatch=64, **EXACT) as llm:
        expected = converse(llm)
    emulate(order=order, **machine)
    with Probe(tiny(model), n_ubatch=64, **{"moe_cache_mib": 0.7} | settings, **EXACT) as llm:
        assert relative_error(converse(llm), expected) < 1e-5
        assert llm.cache_stats().hits > 0


def test_two_gpus_each_cache_their_own_layers(tiny, emulate):
    expected = uncached(tiny("qwen3moe"))
    emulate(devices=2, order="mixed")
    with Probe(tiny("qwen3moe"), moe_cache_mib=1, **EXACT) as llm:
        assert_same_logits(llm, expected)
        stats = llm.cache_stats()
    assert all(layer.hits and layer.misses for layer in stats.layers)
    assert stats.device_bytes <= 2**20


def test_layers_whose_experts_are_on_the_gpu_need_no_cache(tiny, emulate):
    expected = uncached(tiny("qwen35moe"))
    emulate()
    with Probe(tiny("qwen35moe"), n_cpu_moe=2, moe_cache_mib=0.5, **EXACT) as llm:
        assert_same_logits(llm, expected)
        assert [layer.hits > 0 for layer in llm.cache_stats().layers] == [True, True, False, False]


def test_a_lora_on_experts_is_applied_and_its_layer_named(tiny, emulate, tmp_path):
    matrices = {"blk.1.ffn_up_exps.weight": (16, 32, 64)}
    lora = str(fixtures.write_lora(tmp_path / "lora.gguf", "qwen3moe", matrices))
    plain = uncached(tiny("qwen3moe"))
    with Probe(tiny("qwen3moe"), lora_path=lora, **EXACT) as llm:
        expected = [(llm.decode(batch), None) for batch in BATCHES]
    assert relative_error(expected[0][0], plain[0][0]) > 1e-2
    emulate()
    with pytest.warns(RuntimeWarning, match="layer 1 .* a LoRA adapts its experts"):
        llm = Probe(tiny("qwen3moe"), lora_path=lora, moe_cache_mib=0.7, **EXACT)
    with llm:
        assert_same_logits(llm, expected)
        assert [layer.hits > 0 for layer in llm.cache_stats().layers] == [True, False, True, True]


def first_layer(path, sizes, **arguments):
    """Later layers would magnify a last-bit difference, as they round their inputs to 8 bits."""
    with Probe(path, watch="ffn_moe_out-0", **arguments) as llm:
        for size in sizes:
            llm.decode(random_tokens(size, size))
            yield llm.values["ffn_moe_out-0"]


NOT_WEIGHTS = {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64"}


@pytest.mark.parametrize(
    "kind", [t for t in Type if t.name not in NOT_WEIGHTS], ids=lambda t: t.name
)
def test_the_cpu_op_agrees_with_ggml_for_every_type(kind, emulate, tmp_path):
    shape = Shape(
        "qwen3moe",
        1,
        width=512,
        expert_width=256,
        n_expert=3,
        n_used=2,
        types={"exps.weight": kind},
    )
    write_model(path := tmp_path / "model.gguf", shape)
    sizes = [1, 2, 3, 4, 9]
    emulate()
    expected = list(first_layer(path, sizes, n_gpu_layers=-1))
    found = first_layer(path, sizes, moe_cache_mib=16, moe_cache_upload_mib=0)
    errors = [relative_error(*outputs) for outputs in zip(found, expected, strict=True)]
    if kind in (
        Type.Q4_1,
        Type.Q5_1,
    ):  # for which ggml, unlike us, rounds each block's sum of inputs
        assert max(errors) < 1e-2
    else:
        assert min(errors) < 1e-5
        assert max(errors) < 3e-3  # a hidden value may round to the next of its 8-bit steps


def test_layers_of_different_types_share_one_budget(tiny, emulate):
    emulate()
    with Probe(tiny("mixed-types"), n_gpu_layers=-1) as llm:
        *_, expected = (llm.decode(random_tokens(31)) for _ in range(3))
    with Probe(tiny("mixed-types"), moe_cache_mib=6) as llm:
        llm.decode(random_tokens(31), prompt=True)
        llm.decode(random_tokens(31))
        assert relative_error(llm.decode(random_tokens(31)), expected) < 2e-2
        stats = llm.cache_stats()
    assert all(layer.hits and layer.misses for layer in stats.layers)
    assert stats.device_bytes <= 6 * 2**20

"""A cache that was asked for works, or the load says why it cannot."""

import pickle

import pytest
from support.probe import Probe, random_tokens
from support.processes import free_port

from llamahybrid import Llama
from llamahybrid._native import devices


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"moe_cache_mib": -1}, ValueError, "moe_cache_mib must be from 0"),
        ({"moe_cache_mib": float("nan")}, ValueError, "moe_cache_mib must be from 0"),
        ({"moe_cache_mib": "3200"}, TypeError, "moe_cache_mib must be a number"),
        ({"n_cpu_moe": 1.5}, TypeError, "n_cpu_moe must be a whole number"),
        (
            {"moe_cache_mib": 1, "moe_cache_hybrid": True, "moe_cache_cpu_share": 0.5},
            ValueError,
            "different modes",
        ),
        ({"moe_cache_mib": 0.05}, ValueError, "cannot hold the experts of one token"),
        ({"moe_cache_mib": 1, "n_cpu_moe": 0}, ValueError, "nothing to hold"),
        ({"rpc_servers": "localhost"}, ValueError, "host:port"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error, message, tiny, emulate):
    emulate()
    with pytest.raises(error, match=message):
        Llama(tiny("qwen3moe"), verbose=False, **arguments)


def test_a_cache_needs_a_gpu(tiny):
    with pytest.raises(ValueError, match="needs a GPU"):
        Llama(tiny("qwen3moe"), moe_cache_mib=1, verbose=False)


def test_a_cache_needs_experts(smollm2, emulate):
    emulate()
    with pytest.raises(ValueError, match="this one is dense"):
        Llama(smollm2, moe_cache_mib=64, verbose=False)


def test_a_cache_larger_than_the_card_is_refused_with_the_numbers(tiny, emulate):
    emulate(vram_mib=6)
    with pytest.raises(ValueError, match=r"needs \d+ MiB on Emulated0, which has \d+ MiB free"):
        Llama(tiny("mixed-types"), moe_cache_mib=8, verbose=False)


def test_an_absent_rpc_server_is_named(tiny):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(ConnectionError, match=address):
        Llama(tiny("qwen3moe"), rpc_servers=address, verbose=False)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("gtx", "unknown machine 'gtx'"),
        ("rtx4060-laptop,link=3", "unknown key 'link'"),
        ("rtx4060-laptop,link_gbps=0", "not a possible value"),
    ],
)
def test_a_wrong_emulated_machine_is_named(spec, message, tiny, emulate):
    emulate(spec)
    with pytest.raises(ValueError, match=message):
        Llama(tiny("qwen3moe"), verbose=False)


def test_layers_left_on_the_cpu_are_named(tiny, emulate):
    emulate()
    with pytest.warns(RuntimeWarning, match="layer 0 is not cached: it does not run on a GPU"):
        Llama(tiny("qwen3moe"), n_gpu_layers=4, moe_cache_mib=1, verbose=False).close()


def test_refused_pinned_memory_is_reported(tiny, emulate):
    emulate(pinned=0)
    with pytest.warns(RuntimeWarning, match="refused pinned host memory"):
        Llama(tiny("qwen3moe"), moe_cache_mib=1, verbose=False).close()


@pytest.mark.parametrize("mib", [0.3, 0.7, 1.3])
def test_the_counters_add_up_and_the_cache_keeps_to_its_size(mib, tiny, emulate):
    emulate()
    with Probe(tiny("gpt-oss"), moe_cache_mib=mib) as llm:
        for token in random_tokens(30):
            llm.decode([token])
        stats = llm.cache_stats()
    assert 0.85 * mib * 2**20 < stats.device_bytes <= mib * 2**20
    assert [layer.hits + layer.misses for layer in stats.layers] == [30 * 4] * 4
    assert stats.hit_rate == sum(layer.hits for layer in stats.layers) / (30 * 4 * 4)
    assert 0 < sum(layer.resident for layer in stats.layers) <= stats.slots


def test_a_prompt_primes_the_cache_for_the_reply(tiny, emulate):
    emulate()
    with Probe(tiny("qwen3moe"), moe_cache_mib=0.7) as llm:
        llm.decode([7] * 64, prompt=True)
        # The last layer has seen one token, and the first token does not wait for its experts.
        assert [layer.resident > 0 for layer in llm.cache_stats().layers] == [True] * 3 + [False]
        llm.decode([7])
        llm.decode([7])
        assert [layer.hits for layer in llm.cache_stats().layers] == [8, 8, 8, 4]


def test_a_pickled_model_keeps_its_cache(tiny, emulate):
    emulate()
    llm = Llama(tiny("qwen3moe"), moe_cache_mib=0.7, verbose=False)
    assert pickle.loads(pickle.dumps(llm)).cache_stats().slots == llm.cache_stats().slots > 0


def test_a_load_that_fills_the_card_warns(tiny, emulate, recwarn):
    emulate()
    with Llama(tiny("mixed-types"), verbose=False, n_ctx=256, n_cpu_moe=0, n_gpu_layers=-1):
        (gpu,) = devices.local_gpus()
    assert not recwarn
    emulate(vram_mib=(gpu.total_bytes - gpu.free_bytes) / 2**20 * 1.003)
    fixed = {"n_ubatch": 512, "n_ctx": 256, "n_cpu_moe": 0, "n_gpu_layers": -1}
    with pytest.warns(RuntimeWarning, match="only 0 MiB free after the load"):
        Llama(tiny("mixed-types"), verbose=False, **fixed).close()


def test_an_odd_number_of_sequences_reserves_no_staging_buffer(tiny, emulate):
    def used_bytes(n_sequences):
        class WithSequences(Probe):
            def _prepare_context(self, params):
                params.n_seq_max, params.kv_unified = n_sequences, True

        with WithSequences(tiny("mixed-types"), moe_cache_mib=8, n_ubatch=32, n_ctx=256):
            (gpu,) = devices.local_gpus()
            return gpu.total_bytes - gpu.free_bytes

    emulate()
    assert abs(used_bytes(3) - used_bytes(4)) < 100_000  # a layer's experts are 2 MB

"""The emulated device counts the host's work and never times it, and it can be changed."""

import time

import pytest
from gguf import GGMLQuantizationType as Type
from support.probe import Probe, random_tokens
from support.processes import run_python

from devtools.synthetic import Shape, write_model
from devtools.timeline import take_timeline
from llamahybrid._native import devices, kernels, llama
from llamahybrid._native.rates import measure_cpu, reference_gbps


def modelled_seconds(path, pause=0, **arguments):
    with Probe(path, **arguments) as llm:
        llm.decode([1])  # it pays for sampling the last model's logits
        start = devices.now()
        for batch in [random_tokens(40), *([token] for token in random_tokens(12))]:
            llm.decode(batch, prompt=True)
            time.sleep(pause)
        llama.llama_synchronize(llm.ctx)
        return devices.now() - start


@pytest.mark.parametrize(
    "placement",
    [{"n_cpu_moe": 3}, {"moe_cache_mib": 6}, {"moe_cache_mib": 6, "moe_cache_cpu_share": 1.0}],
    ids=["layer split", "hybrid", "CPU share"],
)
def test_a_modelled_time_does_not_depend_on_the_host(placement, tiny, emulate):
    emulate()
    first = modelled_seconds(tiny("mixed-types"), n_threads=2, **placement)
    second = modelled_seconds(tiny("mixed-types"), pause=0.005, n_threads=1, **placement)
    assert second == pytest.approx(first, rel=1e-6)


def test_a_type_that_unpacks_slowly_is_bound_by_the_cores(emulate):
    emulate(cpu_threads=1, ram_gbps=1000, wake_us=0)
    kinds = (Type.Q8_0, Type.IQ2_S)
    fast, slow = (measure_cpu(2, n_rounds=1, types=(k, k))[0].fused_gbps for k in kinds)
    expected = reference_gbps(kinds[0], 1, fused=True) / reference_gbps(kinds[1], 1, fused=True)
    assert fast / slow == pytest.approx(expected, rel=0.05) and expected > 2


def test_a_prompt_through_the_cache_costs_the_device_no_more_than_without(emulate, tmp_path):
    """A full cache has eight times a layer's experts as slots, which would make its tiles narrow."""
    types = {"exps.weight": Type.Q8_0}
    write_model(path := tmp_path / "model.gguf", Shape("qwen3moe", 8, types=types))
    emulate(timeline=1, kernel_us=0, launch_us=0, vram_gbps=1, tflops=1000)
    busy = []
    for placement in [{"n_gpu_layers": -1}, {"moe_cache_mib": 2}]:
        with kernels.stock(), Probe(path, **placement) as llm:
            take_timeline()
            llm.decode(random_tokens(512), prompt=True)
            runs = [each for each in take_timeline() if each["lane"] == "kernels"]
            busy.append(sum(each["end_ns"] - each["start_ns"] for each in runs))
    assert busy[1] < 1.05 * busy[0]


def test_one_process_may_emulate_several_machines_and_then_none(tiny):
    code = """
import os, sys
from llamahybrid import Llama
for machine in ["rtx4060-laptop", "rtx5060ti-pcie3", "", "rtx4060-laptop"]:
    os.environ["LLAMAHYBRID_EMULATE"] = machine
    with Llama(sys.argv[1], verbose=False) as llm:
        llm("Hello", max_tokens=2)
        print(llm.plan.placement)
"""
    placements = run_python(code, tiny("qwen3moe")).stdout.split()
    assert placements == ["all-on-gpu", "all-on-gpu", "cpu", "all-on-gpu"]

"""Our kernels and ops for the CPU, and the models that run on them without a cache."""

import dataclasses
import json
import os
import re
import subprocess

import pytest
from gguf import GGMLQuantizationType as Type
from support import LLAMA_CPP, ROOT, fixtures
from support.probe import EXACT, Probe, random_tokens, relative_error
from support.processes import rpc_server, run_command, run_python

from devtools.synthetic import write_model
from llamahybrid._native import kernels

TYPES = """q2_0 q4_0 q4_1 q5_0 q5_1 q8_0 mxfp4 q2_K q3_K q4_K q5_K q6_K
iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_nl iq4_xs"""


def checked_by(program):
    build = ROOT / "build/native"
    subprocess.run(["cmake", "--build", build, "--target", program], check=True)
    result = subprocess.run([build / "bin" / program], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    rows = [line.split() for line in result.stdout.splitlines()]
    return {kind for name, kind, *_ in rows if name == kernels.in_use()}


def test_each_kernel_agrees_with_the_dequantised_weights():
    assert checked_by("check-kernels") == set(TYPES.split())


def test_every_type_that_llama_cpp_tiles_has_a_kernel_of_ours():
    """Without one, our op multiplies a prompt's tokens one at a time, and is far slower."""
    tiled = LLAMA_CPP / "ggml/src/ggml-cpu/tiled/tiled.cpp"
    types = set(re.findall(r"case ggml_type_(\w+):", tiled.read_text(encoding="utf-8").lower()))
    assert "q4_k" in types and types <= set(TYPES.lower().split())


def test_each_op_agrees_with_its_definition():
    ops = {"mul_mat", "attention", "delta_net", "convolution", "left_to_ggml"}
    assert checked_by("check-ops") == ops


def logits_of(path, **arguments):
    with Probe(path, **arguments) as llm:
        return [llm.decode(random_tokens(size, size)) for size in (40, 1, 3, 1)]


# Each setting leaves one of our ops as the only difference from llama.cpp, whose attention rounds queries to F16.
@pytest.mark.parametrize(
    ("model", "settings", "tolerance"),
    [
        ("qwen35moe", EXACT, 2e-5),
        ("mtp", EXACT | {"draft": "mtp"}, 2e-5),
        ("qwen3moe", {}, 2e-3),
        ("gpt-oss", {}, 2e-3),
    ],
)
def test_our_ops_run_in_a_model_and_give_llama_cpps_logits(model, settings, tolerance, tiny):
    with kernels.stock():
        expected = logits_of(tiny(model), **settings)
    errors = list(map(relative_error, logits_of(tiny(model), **settings), expected))
    assert min(errors) > 0 and max(errors) < tolerance


@pytest.mark.parametrize("node", ["conv_input", "state_predelta", "conv_output_raw", "new_state"])
def test_a_watched_node_has_its_usual_values(node, tiny):
    def watched():
        with Probe(tiny("qwen35moe"), watch=f"{node}-0", **EXACT) as llm:
            llm.decode(random_tokens(5))
            llm.decode(random_tokens(2))
            return llm.values[f"{node}-0"]

    with kernels.stock():
        expected = watched()
    assert relative_error(watched(), expected) < 1e-5


def first_layer(path, **arguments):
    """Its output for several batch sizes, and whether our op made it."""
    with Probe(path, watch="ffn_moe_out-0", **arguments) as llm:
        for size in (1, 3, 20, 300):
            llm.decode(random_tokens(size, size))
            yield llm.values["ffn_moe_out-0"], ("ffn_moe_out-0", "CUSTOM") in llm.nodes


def quantised(model, folder, kind=Type.Q4_0, **sizes):
    shape = dataclasses.replace(fixtures.SHAPES[model], types={"exps.weight": kind}, **sizes)
    write_model(path := folder / "model.gguf", shape)
    return path


def assert_our_op_matches_llama_cpp(path):
    with kernels.stock():
        expected, by_our_op = zip(*first_layer(path), strict=True)
    assert not any(by_our_op)
    found, by_our_op = zip(*first_layer(path), strict=True)
    errors = list(map(relative_error, found, expected))
    assert all(by_our_op) and min(errors) < 1e-5 and max(errors) < 3e-3


@pytest.mark.parametrize("model", ["qwen35moe", "gpt-oss", "merged", "scaled"])
def test_without_a_gpu_our_op_computes_what_llama_cpp_does(model, tmp_path):
    assert_our_op_matches_llama_cpp(quantised(model, tmp_path))


@pytest.mark.parametrize("kind", [Type.IQ1_S, Type.IQ1_M, Type.IQ2_XS])
def test_the_smallest_types_give_llama_cpps_result_in_a_model(kind, tmp_path):
    path = quantised("qwen3moe", tmp_path, kind, n_layer=1, width=256, expert_width=256)
    assert_our_op_matches_llama_cpp(path)


@pytest.mark.parametrize("op_offload", [True, False])
def test_in_a_layer_split_it_takes_what_the_gpu_does_not(op_offload, emulate, tmp_path):
    path = quantised("gpt-oss", tmp_path)
    emulate()
    expected = [values for values, _ in first_layer(path, n_gpu_layers=-1)]
    found, by_our_op = zip(*first_layer(path, n_cpu_moe=2, op_offload=op_offload), strict=True)
    assert by_our_op == (True, True, True, not op_offload)
    assert max(map(relative_error, found, expected)) < 3e-3


def test_a_split_with_a_remote_gpu_keeps_it_on_this_machine(tmp_path):
    path = quantised("qwen3moe", tmp_path)
    expected = [values for values, _ in first_layer(path, **EXACT)]
    with rpc_server() as address:
        split = first_layer(path, rpc_servers=address, n_cpu_moe=2, **EXACT)
        found, by_our_op = zip(*split, strict=True)
        with Probe(path, rpc_servers=address, n_cpu_moe=2, **EXACT) as llm:
            assert llm.plan.placement == "layer-split"
            logits = llm.decode(random_tokens(5))
    assert all(by_our_op) and max(map(relative_error, found, expected)) < 1e-5
    with Probe(path, **EXACT) as llm:
        assert relative_error(logits, llm.decode(random_tokens(5))) < 1e-4


PRIVATE_MIB = """
import sys, psutil
from llamahybrid import Llama
llm = Llama(sys.argv[1], n_ctx=256, verbose=False)
memory = psutil.Process().memory_info()
print((memory.rss - memory.shared) >> 20)
"""


def test_experts_are_mapped_and_not_repacked(granite):
    ours = int(run_python(PRIVATE_MIB, granite).stdout)
    stock = run_python(PRIVATE_MIB, granite, env=os.environ | {kernels.VARIABLE: kernels.STOCK})
    assert ours < int(stock.stdout) - 400


def test_doctor_names_them_and_a_wrong_name_is_refused(load, monkeypatch):
    report = json.loads(run_command("doctor", "--json").stdout)
    assert report["host"]["expert_kernels"] in ("avx2", "avx-vnni", "avx512", "neon")
    monkeypatch.setenv(kernels.VARIABLE, "mmx")
    with pytest.raises(ValueError, match=r"LLAMAHYBRID_CPU_KERNELS is 'mmx'.*llama\.cpp"):
        load("qwen3moe")

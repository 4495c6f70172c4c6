"""The hybrid cache on a real GPU backend. Mesa's lavapipe runs it without a GPU."""

import json
import os

import pytest
from support import ROOT
from support.processes import run_python

pytestmark = pytest.mark.extended

GENERATE = """
import itertools, json, sys
from llamahybrid import Llama
llm = Llama(sys.argv[1], verbose=False, **json.loads(sys.argv[2]))
prompt = llm.tokenize(sys.argv[3].encode())
tokens = list(itertools.islice(llm.generate(prompt, temp=0), int(sys.argv[4])))
stats = llm.cache_stats()
text = llm.detokenize(tokens).decode(errors="replace")
print(json.dumps([tokens, text, stats.hits, stats.misses]))
"""
COMPARE = """
import sys
from support.probe import EXACT, Probe, random_tokens, relative_error
def logits(**placement):
    with Probe(sys.argv[1], **EXACT, **placement) as llm:
        return llm.decode(random_tokens(40))
print(relative_error(logits(moe_cache_mib=0.7), logits(n_gpu_layers=0, op_offload=False)))
"""
IN_PASSES = """
import sys, numpy
from support import fixtures
from support.probe import EXACT, Probe, pass_facts, random_tokens, relative_error
def logits(**placement):
    with Probe(sys.argv[1], **EXACT, **placement) as llm:
        found = [llm.decode(random_tokens(size, size), prompt=True) for size in (100, 1, 70, 1)]
        return numpy.concatenate(found), pass_facts(llm).n_passes
found, n_passes = logits(**fixtures.IN_PASSES)
print(relative_error(found, logits(n_gpu_layers=0, op_offload=False)[0]), n_passes)
"""
KV_LOAN = """
import json, sys, compare_with_cpu
print(json.dumps(compare_with_cpu.compare_kv_loan(sys.argv[1])))
"""
LIST_DEVICES = "import ctypes, os; ctypes.CDLL(os.environ['GGML_BACKEND_PATH']).ggml_backend_init()"
VULKAN = {
    "GGML_BACKEND_PATH": str(ROOT / "build/vulkan/bin/libggml-vulkan.so"),
    "GGML_VK_VISIBLE_DEVICES": "0",
}
# For equal tokens: both round F32 to F16.
FULL_PRECISION = {"GGML_VK_DISABLE_F16": "1", "GGML_VK_DISABLE_COOPMAT": "1"}
for driver in ROOT.glob("build/vulkan-sdk/share/vulkan/icd.d/lvp*.json"):
    VULKAN["VK_DRIVER_FILES"] = str(driver)


def generate(model, prompt, count, environment, **arguments):
    result = run_python(
        GENERATE, model, json.dumps(arguments), prompt, count, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("op_offload", [True, False])
@pytest.mark.parametrize("model", ["qwen35moe", "qwen3moe", "gpt-oss"])
def test_fixtures_give_the_tokens_of_the_cpu(model, op_offload, tiny):
    prompt = "A prompt that is long enough to be sent to the device whole."
    expected = generate(tiny(model), prompt, 24, {})[0]
    tokens, _, hits, misses = generate(
        tiny(model), prompt, 24, VULKAN | FULL_PRECISION, moe_cache_mib=0.7, op_offload=op_offload
    )
    assert tokens == expected
    assert hits > 0 and misses > 0


def test_prompts_that_run_layer_by_layer_give_the_logits_of_the_cpu(tiny):
    environment = os.environ | VULKAN | FULL_PRECISION
    path = tiny("qwen35moe-large-experts")
    result = run_python(IN_PASSES, path, env=environment, cwd=ROOT / "tests")
    assert result.returncode == 0, result.stderr
    error, n_passes = map(float, result.stdout.split())
    assert error < 1e-4 and n_passes == 2


def test_experts_in_the_kv_cache_give_way_to_the_text(tmp_path):
    environment = os.environ | VULKAN | FULL_PRECISION | {"PYTHONPATH": str(ROOT / "scripts")}
    result = run_python(KV_LOAN, tmp_path, env=environment, cwd=ROOT / "tests")
    assert result.returncode == 0, result.stderr
    row = json.loads(result.stdout)
    assert row["hybrid"] < 5e-3 and row["slots"] > 0


def test_cooperative_matrices_give_the_logits_of_the_cpu(tiny):
    """This architecture has matrices of fewer rows than a tile."""
    environment = os.environ | VULKAN
    assert "matrix cores: KHR_coopmat" in run_python(LIST_DEVICES, env=environment).stderr
    result = run_python(COMPARE, tiny("qwen35moe"), env=environment, cwd=ROOT / "tests")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) < 0.05


def test_granite_answers(granite):
    _, text, hits, misses = generate(
        granite, "The capital of France is", 4, VULKAN | FULL_PRECISION, moe_cache_mib=200
    )
    assert "Paris" in text
    assert hits > 0 and misses > 0

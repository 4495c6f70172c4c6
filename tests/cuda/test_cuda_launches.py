"""What ggml-cuda launches. Only its host code runs here, on models without weights."""

import collections
import re

import pytest
from gguf import GGMLQuantizationType as Type
from support.probe import Probe, random_tokens

from devtools import qwen_shape, synthetic
from devtools.timeline import take_timeline
from llamahybrid._native import kernels, llama

pytestmark = pytest.mark.cuda

N_LAYERS, N_EXPERTS, EXPERT_MIB = 32, 256, 0.4531
PRODUCT = re.compile(r"kernel \S+ (mul_mat|mm_ids_helper|quantize)")


@pytest.fixture(autouse=True)
def dry(cuda_on_cpu, monkeypatch):
    monkeypatch.setenv("CUDA_ON_CPU", "dry")


@pytest.fixture(scope="module")
def many_experts(tmp_path_factory):
    """As many as Qwen3.6 has in a layer, but small enough for 7,000 slots."""
    types = {"down_exps.weight": Type.Q5_K, "exps.weight": Type.Q4_K}
    sizes = {"width": 512, "expert_width": 512, "n_expert": N_EXPERTS, "n_used": 8}
    shape = synthetic.Shape("qwen3moe", N_LAYERS, types=types, **sizes)
    return synthetic.write_hollow(tmp_path_factory.mktemp("hollow") / "model.gguf", shape)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    path = tmp_path_factory.mktemp("hollow") / "model.gguf"
    return synthetic.write_hollow(path, qwen_shape.shape(4))


def decode(llm, n_tokens):
    llm.decode(random_tokens(n_tokens), prompt=n_tokens >= 32)
    llama.llama_synchronize(llm.ctx)


def kernel_names(trace):
    return collections.Counter(line.split()[2] for line in trace if line.startswith("kernel"))


@pytest.mark.parametrize("n_slots", [200, 1800, 7000])
def test_the_cache_gets_the_kernels_and_tiles_of_a_layer_split(n_slots, many_experts, take_trace):
    def products(**placement):
        """By batch size: each one's grid, name and template arguments."""
        sizes = {"n_ctx": 8192, "n_batch": 4096, "n_ubatch": 4096}
        with Probe(many_experts, use_mmap=True, **sizes, **placement) as llm:
            assert (
                abs(llm.cache_stats().slots - n_slots) < 0.2 * n_slots or "n_cpu_moe" in placement
            )
            found = {}
            for n_tokens in (1, 4, 16, 24, 31, 100, 512, 2048, 4096):
                take_trace()
                decode(llm, n_tokens)
                found[n_tokens] = set(filter(PRODUCT.match, take_trace()))
            return found

    cached = products(moe_cache_mib=(n_slots + 20) * EXPERT_MIB)
    for n_tokens, of_the_split in products(n_cpu_moe=N_LAYERS // 2).items():
        assert cached[n_tokens] <= of_the_split  # whose layers in RAM do not fuse gate and up
    for n_tokens, width in {512: 16, 2048: 64, 4096: 128}.items():
        assert set(re.findall(r"mul_mat_q \[.*? J = (\d+)", "\n".join(cached[n_tokens]))) == {
            f"{width}"
        }
    assert any("mul_mat_q_few" in line for line in cached[24])


@pytest.mark.parametrize("n_tokens", [1, 4, 512])
def test_the_cache_loses_no_fusion(n_tokens, qwen, take_trace):
    counts = []
    for placement in [{"n_gpu_layers": -1, "n_cpu_moe": 0}, {"moe_cache_mib": 1000}]:
        with Probe(qwen, use_mmap=True, **placement) as llm:
            take_trace()
            decode(llm, n_tokens)
            counts.append(kernel_names(take_trace()))
    on_gpu, cached = counts
    assert on_gpu["topk_moe_cuda"] == cached["topk_moe_cuda"] == 4
    assert on_gpu["moe_weighted_reduction_f32"] == cached["moe_weighted_reduction_f32"] == 4
    added = cached - on_gpu
    assert added.pop("lh::point_tiles", 0) <= 3 * 4
    assert added.total() <= 2 * 4  # each layer's lookup of slots, and its sum with the misses


def test_decoding_keeps_its_cuda_graphs(qwen, take_trace):
    with Probe(qwen, use_mmap=True, moe_cache_mib=1000) as llm:
        for _ in range(3):
            decode(llm, 1)
        assert take_trace().count("capture") >= 2 * 4
        for _ in range(8):
            decode(llm, 1)
            trace = take_trace()
            assert "capture" not in trace and trace.count("graph") == 2 * 4 + 1


PLACEMENTS = {
    "all on the GPU": {"n_gpu_layers": -1, "n_cpu_moe": 0},
    "layer split": {"n_cpu_moe": 3},
    "upload cache": {"moe_cache_mib": 1000, "moe_cache_hybrid": False},
    "CPU share": {"moe_cache_mib": 1000, "moe_cache_cpu_share": 1.0},
    "hybrid": {"moe_cache_mib": 1000},
}


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_the_emulator_counts_the_same_kernels(placement, qwen, take_trace, emulate):
    def counts(count):
        with kernels.stock():
            llm = Probe(qwen, use_mmap=True, flash_attn=True, **PLACEMENTS[placement])
        with llm:
            for n_tokens in (128, 1, 4, 16):
                count()
                decode(llm, n_tokens)
                yield count()

    real = list(counts(lambda: kernel_names(take_trace()).total()))
    emulate(timeline=1)
    modelled = counts(lambda: sum(entry["kernels"] for entry in take_timeline()))
    assert list(modelled) == pytest.approx(real, rel=0.05)

"""Layers whose experts differ in type have pools of their own, as in the real Qwen3.6 files."""

import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.probe import EXACT, Probe, random_tokens, relative_error

from devtools import synthetic
from devtools.synthetic import Shape
from devtools.timeline import take_timeline

ODD_LAYER = 5


@pytest.fixture(scope="module")
def one_odd_layer(tmp_path_factory):
    path = tmp_path_factory.mktemp("pools") / "model.gguf"
    types = {f"blk.{ODD_LAYER}.ffn_down_exps.weight": Type.F16}
    synthetic.write_model(path, Shape("qwen3moe", n_layer=8, types=types))
    return path


def converse(llm):
    logits = []
    for turn in range(3):
        logits.append(llm.decode(random_tokens(64, turn), prompt=True))
        logits += [llm.decode([token]) for token in random_tokens(4, turn)]
    return np.concatenate(logits)


@pytest.mark.parametrize("order", ["uploads-first", "compute-first"])
def test_a_pool_of_one_layer_takes_prompts_too(order, one_odd_layer, emulate):
    with Probe(one_odd_layer, **EXACT) as llm:
        expected = converse(llm)
    emulate(order=order, timeline=1)
    with Probe(one_odd_layer, moe_cache_mib=0.9, **EXACT) as llm:
        take_timeline()
        assert relative_error(converse(llm), expected) < 1e-3  # F16 weights round their inputs
        stats, timeline = llm.cache_stats(), take_timeline()
    assert stats.layers[ODD_LAYER].resident == 8 > stats.slots / 8
    staged = [each for each in timeline if each["lane"] == "to-device" and "exps" in each["label"]]
    assert not staged


def test_no_pool_holds_more_values_than_cudas_kernels_can_count(emulate, tmp_path):
    """Each pool needs a token's experts and as many zero slots, so the least size tells their number."""

    def least_mib(n_layer):
        sizes = {"width": 2048, "expert_width": 1024, "n_expert": 256, "n_used": 8}
        shape = Shape("qwen3moe", n_layer, types={"exps.weight": Type.F16}, **sizes)
        with pytest.raises(ValueError, match="needs at least") as error:
            Probe(synthetic.write_hollow(tmp_path / "model.gguf", shape), moe_cache_mib=1)
        return int(re.search(r"at least (\d+) MiB", str(error.value))[1])

    emulate()
    one_pool = least_mib(1)
    assert [round(least_mib(n) / one_pool) for n in (3, 4, 7)] == [1, 2, 3]  # 2**29 values a layer

"""Experts are pinned a layer at a time, as far as the budget and the driver allow."""

import re
import shutil
import sys

import numpy as np
import pytest
from support.mappings import mapped_kib
from support.probe import EXACT, Probe, random_tokens
from support.processes import LLAMAHYBRID, complete, http_server

from llamahybrid._formats.gguf_facts import read_facts

RESERVED_MIB = 64  # for the context's own pinned buffers
CACHE = {"moe_cache_mib": 6, "n_ctx": 256, "n_ubatch": 64}


def logits(llm):
    batches = [random_tokens(size, size) for size in (40, 1, 1, 5, 1)]
    return np.concatenate([llm.decode(batch, prompt=len(batch) > 31) for batch in batches])


@pytest.fixture
def model(tiny, emulate, tmp_path):
    """A path that no other test has mapped, and its four layers' MiB of experts."""
    emulate()
    path = shutil.copy(tiny("mixed-types"), tmp_path / "m.gguf")
    return path, [size / 2**20 for size in read_facts(path).expert_bytes]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_layers_beyond_the_budget_stay_mapped_and_no_expert_is_in_ram_twice(model, emulate):
    path, layers = model
    with Probe(path, **CACHE, **EXACT) as llm:
        expected = logits(llm)
        assert mapped_kib(path) is None
    emulate(pinned_mib=RESERVED_MIB + sum(layers[:3]) + 0.5)
    with Probe(path, moe_pinned_mib=sum(layers) - 0.1, **CACHE, **EXACT) as llm:
        at_the_load = mapped_kib(path) / 1024
        assert logits(llm).tobytes() == expected.tobytes() and llm.cache_stats().hits > 0
    assert layers[3] <= at_the_load < sum(layers[1:])  # the system maps some neighbouring pages too


@pytest.mark.parametrize("n_pinned", [pytest.param(0, marks=pytest.mark.extended), 3])
def test_a_driver_that_refuses_sooner_leaves_the_cache_its_own_buffers(n_pinned, model, emulate):
    path, layers = model
    with Probe(path, **CACHE, **EXACT) as llm:
        expected = logits(llm)
    emulate(pinned_mib=RESERVED_MIB + sum(layers[:n_pinned]) + (0.1 if n_pinned else -1))
    with pytest.warns(RuntimeWarning) as caught, Probe(path, **CACHE, **EXACT) as llm:
        assert logits(llm).tobytes() == expected.tobytes()
    (warning,) = caught
    assert f"pinned host memory for the experts of {4 - n_pinned} of 4" in str(warning.message)


def test_the_server_keeps_to_the_budget(model, tmp_path):
    path, layers = model
    flags = ["--moe-cache-hybrid", "--moe-cache-mib", 6, "-c", 256, "-lv", 4]
    command = [*LLAMAHYBRID, "serve", "-m", path, "--moe-pinned-mib", sum(layers[:2]), *flags]
    with (log := tmp_path / "log").open("w") as file, http_server(command, stderr=file) as url:
        assert complete(url, prompt=random_tokens(40), n_predict=1)["tokens_evaluated"] == 40
    (pinned,) = re.findall(r"Emulated_Host model buffer size = +(\S+)", log.read_text())
    embeddings = read_facts(path).tensors["token_embd.weight"].size / 2**20
    assert float(pinned) == pytest.approx(sum(layers[:2]) + embeddings, abs=0.02)

"""A real MoE model through the hybrid cache: from Python and the server, emulated and over RPC."""

import contextlib
import re

import numpy as np
import openai
import pytest
from support.probe import Probe, mean_kl
from support.processes import LLAMAHYBRID, http_server, rpc_server, run_command

from llamahybrid import Llama, Profile

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
TEXT = (
    "A river carries gravel for as long as it runs fast. Where the valley widens the water slows, "
    "the stones drop out first, then the sand, and the finest mud travels on to the sea. Over the "
    "centuries this sorting builds a plain on which people like to farm, and which floods."
)


@pytest.fixture(params=["emulated", "rpc"])
def rpc(request, emulate):
    """The RPC server's address, or None with the emulated device."""
    if request.param == "emulated":
        emulate(order="mixed")
        yield None
    else:
        with rpc_server() as address:
            yield address


def test_it_chats_from_python(granite, rpc):
    llm = Llama(granite, moe_cache_mib=200, rpc_servers=rpc, verbose=False)
    with contextlib.closing(llm):
        reply = llm.create_chat_completion(QUESTION, max_tokens=12, temperature=0)
        stats = llm.cache_stats()
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert stats.hits > 0 and stats.misses > 0


def test_it_chats_through_the_server(granite, rpc, tmp_path):
    profile, log = tmp_path / "granite.moeprof", tmp_path / "log"
    flags = "-ngl 99 -fa on --n-cpu-moe 40 --moe-cache-mib 200 --moe-cache-hybrid -c 512 -t 2 -lv 4"
    command = [*LLAMAHYBRID, "serve", "-m", granite, *flags.split(), "--moe-cache-profile", profile]
    command += ["--rpc", rpc] if rpc else []
    with log.open("w") as stderr, http_server(command, stderr=stderr) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        reply = client.chat.completions.create(
            model="any", messages=QUESTION, max_tokens=12, temperature=0
        )
    assert "Paris" in reply.choices[0].message.content
    assert re.search(r"hybrid cache: [1-9]\d* hits, [1-9]\d* misses", log.read_text())
    assert Profile.load(profile).scores.shape == (24, 32)


@pytest.mark.extended
def test_the_chat_command_reports_speed_and_hits(granite, emulate):
    emulate()
    flags = ["-m", granite, "--moe-cache-mib", 200, "-c", 512, "-n", 12, "--temp", 0]
    result = run_command("chat", *flags, input=QUESTION[0]["content"])
    assert "Paris" in result.stdout
    assert re.search(r"tokens/s \(modelled\), hit rate \d+%", result.stderr)


def logits_of_text(llm):
    tokens = llm.tokenize(TEXT.encode())
    return np.concatenate([llm.decode([token]) for token in tokens])


def test_it_strays_from_the_cpu_no_further_than_the_upload_cache(granite, emulate):
    with Probe(granite) as llm:
        expected = logits_of_text(llm)
    emulate()
    divergence = {}
    for hybrid in (True, False):
        with Probe(granite, moe_cache_mib=200, moe_cache_hybrid=hybrid) as llm:
            divergence[hybrid] = mean_kl(logits_of_text(llm), expected)
    # Both are rounding noise, which a text this short measures only roughly.
    assert divergence[True] < 1.3 * divergence[False] < 0.03


@pytest.mark.extended
def test_a_second_start_hits_more_in_its_first_tokens(granite, emulate, tmp_path):
    emulate()
    rates = []
    for _ in range(2):
        with Probe(granite, moe_cache_mib=200, moe_cache_profile=tmp_path / "a.moeprof") as llm:
            tokens = llm.tokenize(TEXT.encode())
            for token in tokens[:8]:
                llm.decode([token])
            rates.append(llm.cache_stats().hit_rate)
            llm.decode(tokens[8:], prompt=True)
    assert rates[1] > rates[0] + 0.15


def test_a_cold_cache_starts_with_the_first_layers_and_gives_them_up(granite, emulate):
    emulate()
    with Probe(granite, moe_cache_mib=200) as llm:
        stats = llm.cache_stats()
        assert sum(layer.resident for layer in stats.layers) == stats.slots
        assert (stats.layers[0].resident, stats.layers[-1].resident) == (32, 0)
        llm.decode(llm.tokenize(b"The capital of France is"), prompt=True)
        for token in (100, 101):
            llm.decode([token])
        assert sum(layer.resident for layer in llm.cache_stats().layers[12:]) > stats.slots / 10


@pytest.mark.parametrize("placement", [{}, {"n_cpu_moe": 24}, {"moe_cache_mib": 100}])
def test_a_quantised_kv_cache_fits_the_graph_of_a_model_with_few_tensors(
    placement, granite, load, emulate
):
    emulate()
    llm = load(
        granite, type_k="q8_0", type_v="q8_0", flash_attn=True, n_ctx=64, use_mmap=True, **placement
    )
    assert (
        "Paris"
        in llm("The capital of France is", max_tokens=3, temperature=0)["choices"][0]["text"]
    )

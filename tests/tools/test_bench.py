"""The benchmark, the measurements under it, and replays of the cache's policy."""

import json

import numpy as np
import pytest
from support import fixtures
from support.probe import Probe, random_tokens
from support.processes import rpc_process, run_command, run_python

from devtools import synthetic
from devtools.replay import replay
from devtools.timeline import take_timeline
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._native import devices, rates
from llamahybrid._tools.bench import verdict
from llamahybrid._tools.bench.runs import Bench, llama_arguments
from llamahybrid._tools.profiling.recording import Recorder
from llamahybrid._tools.profiling.routing import Routing

SHORT = ["--expert-mib", 6, "-p", 64, "-n", 16, "-r", 2]


def test_it_compares_four_placements_within_one_budget(tiny, emulate, tmp_path):
    emulate()
    chart = tmp_path / "speeds.png"
    result = run_command("bench", "-m", tiny("mixed-types"), *SHORT, "--json", "--chart", chart)
    report = json.loads(result.stdout)
    rows = {row["placement"]: row for row in report["rows"]}
    assert report["kind"] == "modelled"
    assert list(rows) == ["layer-split", "upload-cache", "cpu-share", "hybrid"]
    assert rows["layer-split"]["settings"]["n_cpu_moe"] == 1
    for row in rows.values():
        assert 0 < row["decode_tps"] < row["limit_tps"]
        assert 0 < row["hit_rate"] <= 1
        assert min(row["token_ms"].values()) >= 0
    # The split's one layer in RAM reads four experts there, and the upload cache none.
    least_ms = (
        read_facts(tiny("mixed-types")).expert_bytes[0] / 4 / report["rates"]["ram_gbps"] / 1e6
    )
    cpu_ms = {name: row["token_ms"]["cpu"] for name, row in rows.items()}
    assert cpu_ms["layer-split"] > cpu_ms["upload-cache"] + least_ms
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_its_table_says_modelled(tiny, emulate):
    emulate()
    result = run_command("bench", "-m", tiny("mixed-types"), *SHORT, "--placements", "layer-split")
    assert "Modelled" in result.stdout and "--n-cpu-moe 1" in result.stdout


def test_without_a_gpu_it_compares_our_kernels_with_llama_cpps(tiny):
    result = run_command("bench", "-m", tiny("mixed-types"), *SHORT[2:], "--json")
    report = json.loads(result.stdout)
    assert report["kind"] == "measured"
    assert [row["placement"] for row in report["rows"]] == ["stock-cpu", "fused-cpu"]
    assert all(row["decode_tps"] > 0 == row["hit_rate"] for row in report["rows"])


@pytest.mark.parametrize(
    ("vram_mib", "placement"),
    [pytest.param(130, "hybrid", marks=pytest.mark.extended), (4096, "all-on-gpu")],
)
def test_with_no_flags_it_ends_in_a_verdict_on_the_plan(vram_mib, placement, emulate, tmp_path):
    emulate(vram_mib=vram_mib)
    synthetic.write_model(path := tmp_path / "m.gguf", fixtures.ROOMY)
    lines = run_command("bench", path, "-p", 16, "-n", 8, "-r", 1).stdout.splitlines()
    speeds = {line[:42].strip(): float(line.split()[-2]) for line in lines if "tokens/s" in line}
    *theirs, ours = speeds
    assert ours == f"llamahybrid, {placement}, drafter" and theirs[1] == f"{theirs[0]}, drafter"
    assert max(map(len, lines)) <= 80 and not any("…" in line for line in lines)
    assert lines[-1].endswith("(modelled).")


@pytest.mark.parametrize(
    ("ratios", "said"),
    [
        ([1.4, 1.5, 1.7], "Yes: llamahybrid generates at 1.50 times"),
        ([0.8, 0.8, 0.9], "No: llamahybrid generates at 0.80 times"),
        ([0.9, 1.2, 1.3], "about as fast"),
        ([1.02], "about as fast"),
    ],
)
def test_the_verdict_claims_no_more_than_the_rounds_show(ratios, said):
    assert said in verdict.sentence(ratios, fits=False)


def test_its_baselines_run_llama_cpps_own_ops(tiny, emulate):
    emulate(timeline=1)
    bench = Bench({"model_path": tiny("mixed-types"), "verbose": False}, 0)
    (baseline,), has_our_op = bench.candidates("layer-split"), []
    for settings in (baseline, llama_arguments(baseline)):
        take_timeline()
        bench.run(settings, 4, 1)
        has_our_op.append(
            any(
                each["label"].startswith("ffn_moe_out")
                for each in take_timeline()
                if each["lane"] == "cpu"
            )
        )
    assert has_our_op == [False, True]


def test_without_a_gpu_it_says_so(tiny):
    result = run_command("bench", "-m", tiny("mixed-types"), *SHORT)
    assert result.returncode == 1 and "no GPU" in result.stderr


def test_the_emulated_device_charges_what_its_machine_says(emulate):
    emulate(link_gbps=5, pageable_gbps=2, vram_gbps=10, call_us=0, wait_us=0)
    measured = rates.measure_gpu(devices.local_gpus()[0])
    found = measured.link_gbps, measured.pageable_gbps, measured.vram_gbps
    assert found == pytest.approx((5, 2, 10), rel=0.1)


def test_facts_come_from_the_header(tiny):
    facts = read_facts(tiny("mtp"))
    assert (facts.n_layer, facts.n_vocab, facts.used_share) == (4, 320, 1 / 4)
    assert facts.expert_bytes == [16 * fixtures.EXPERT_BYTES] * 4
    assert facts.host_layers_for(40 * fixtures.EXPERT_BYTES) == 2


def test_a_replay_hits_exactly_as_the_engine_does(tiny, emulate):
    tokens = [token for token in random_tokens(30) for _ in range(4)]
    routing = Recorder(tiny("qwen3moe"), verbose=False).routing_of(tokens)
    emulate()
    budget = {"moe_cache_upload_mib": 2 * fixtures.EXPERT_BYTES / 2**20}
    with Probe(tiny("qwen3moe"), moe_cache_mib=0.7, **budget) as llm:
        for token in tokens:
            llm.decode([token])
        stats = llm.cache_stats()
    result = replay(routing, resident=stats.slots / 64, uploads_per_token=2)
    assert result.hit_rates.mean() == pytest.approx(stats.hit_rate)
    assert result.n_uploads * fixtures.EXPERT_BYTES == stats.uploaded_bytes


def one_layer(experts):
    return Routing(np.array(experts, np.int32).reshape(1, -1, 1), 4)


def test_a_newcomer_must_win_by_the_margin():
    routing = one_layer([0, 1] * 40)
    ours, plain = (
        replay(routing, resident=0.25, uploads_per_token=1, plain=flag) for flag in (False, True)
    )
    assert ours.n_uploads == 1 < plain.n_uploads


def test_a_short_prompt_on_a_new_topic_outweighs_a_long_reply():
    routing = one_layer([0] * 300 + [1] * 26)
    result = replay(routing, resident=0.25, uploads_per_token=1, batches=[1] * 300 + [24, 1, 1])
    assert result.hit_rates[-1] == 1


def test_a_long_prompt_uses_the_cache_from_its_second_batch():
    result = replay(one_layer([2] * 128), resident=0.25, uploads_per_token=1, batches=[-64, 64])
    assert result.hit_rates.tolist() == [0] * 64 + [1] * 64


PRIVATE_MEMORY = """
import json, sys, psutil
from llamahybrid import Llama
llm = Llama(sys.argv[1], verbose=False, **json.loads(sys.argv[2]))
llm.eval(list(range(100, 140)))
memory = psutil.Process().memory_info()
print((memory.rss - memory.shared - llm.cache_stats().device_bytes) / 2**20)
"""


@pytest.mark.extended
def test_the_experts_are_in_host_memory_once(granite, emulate):
    emulate()  # whose "device" memory is this process's too
    cache = {"moe_cache_mib": 100, "n_ubatch": 512}
    split, mapped, pinned = (
        float(run_python(PRIVATE_MEMORY, granite, json.dumps(arguments)).stdout)
        for arguments in ({"n_cpu_moe": 24}, cache | {"use_mmap": True}, cache)
    )
    # The experts have 700 MiB, and the cache's own buffers about 40.
    assert mapped < split + 60 and pinned < split + 700 + 80


def test_measuring_a_remote_gpu_leaves_its_server_alive():
    with rpc_process() as (address, server):
        for _ in range(2):
            assert rates.measure_gpu(devices.gpus(address)[0]).hand_over_us > 0
        assert server.poll() is None

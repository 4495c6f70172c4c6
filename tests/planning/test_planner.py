"""Whatever is left out is planned; what is given stays, or is refused with a way out."""

import json
import os
import re
import shlex
import sys
from unittest import mock

import pytest
from support import fixtures
from support.fixtures import ROOMY
from support.processes import LLAMAHYBRID, run_command, run_python

from devtools import qwen_shape, synthetic
from llamahybrid import Llama
from llamahybrid._cli import server_flags, setting_flags
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._native import devices, rates
from llamahybrid._planning import costs, gpu_advice, hardware
from llamahybrid._planning.machine import Machine


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    synthetic.write_model(path := tmp_path_factory.mktemp("planner") / "roomy.gguf", ROOMY)
    return path


@pytest.fixture
def plan_of(model, known_rates):
    def loaded(path=model, **arguments):
        with Llama(path, verbose=False, **arguments) as llm:
            return llm.plan

    return loaded


@pytest.mark.filterwarnings("ignore:the GPU has no room for the MTP")
@pytest.mark.parametrize(
    ("vram_mib", "placement"),
    [(16, "partly-on-gpu"), (130, "hybrid"), (220, "hybrid"), (2048, "all-on-gpu")],
)
def test_a_plan_holds_at_full_context(vram_mib, placement, model, emulate, known_rates):
    emulate(vram_mib=vram_mib)
    with Llama(model, verbose=False, n_ctx=768) as llm:
        assert llm.plan.placement == placement
        reply = llm([7] * 730, max_tokens=None, temperature=0, logit_bias={256: -1e9, 258: -1e9})
        assert reply["usage"]["total_tokens"] == llm.n_ctx()
        gpu = devices.local_gpus()[0]
        assert llm.plan.memory[gpu.name]["total"] == pytest.approx(
            (gpu.total_bytes - gpu.free_bytes) / 2**20, rel=0.1, abs=2
        )
        assert (llm.cache_stats().hits > 0) == (placement == "hybrid")
        assert (llm.draft_stats().drafted > 0) == (vram_mib > 16)


def test_each_of_several_gpus_is_kept_within_its_memory(emulate, plan_of):
    emulate(vram_mib=110, devices=2)
    *gpus, _ = plan_of().memory.values()
    assert len(gpus) == 2 and all(0 < gpu["total"] < gpu["free"] for gpu in gpus)


@pytest.mark.parametrize(
    ("given", "placement"),
    [
        (
            {
                "n_gpu_layers": -1,
                "n_ctx": 1024,
                "n_threads": 3,
                "flash_attn": False,
                "n_ubatch": 64,
            },
            "hybrid",
        ),
        ({"n_gpu_layers": 0}, "cpu"),
        ({"n_cpu_moe": 8}, "layer-split"),
        ({"n_cpu_moe": 8, "moe_cache_upload_mib": 2}, "hybrid"),
        ({"moe_cache_mib": 0}, "layer-split"),
        ({"moe_cache_mib": 20}, "hybrid"),
        ({"moe_cache_mib": 20, "moe_cache_hybrid": False}, "upload-cache"),
        ({"moe_cache_cpu_share": 0.5}, "cpu-share"),
        (
            {
                "moe_cache_hybrid": True,
                "n_cpu_moe": 7,
                "moe_cache_upload_mib": 3,
                "op_offload": True,
            },
            "hybrid",
        ),
    ],
)
def test_what_is_given_stays(given, placement, emulate, plan_of):
    emulate(vram_mib=160)
    plan = plan_of(**given)
    assert plan.placement == placement and plan.settings.items() >= given.items()


@pytest.mark.parametrize(
    "given",
    [
        {"moe_cache_mib": 500},
        {"n_cpu_moe": 1, "n_gpu_layers": -1},
        {"n_ctx": 1 << 18, "n_gpu_layers": -1},
    ],
)
def test_what_cannot_fit_is_refused_with_the_nearest_setting(given, emulate, plan_of):
    emulate(vram_mib=160)
    name = next(iter(given))
    with pytest.raises(
        ValueError, match=r"needs [\d,]+ MiB on Emulated0, which has 160 MiB free"
    ) as refusal:
        plan_of(**given)
    nearest = int(re.search(rf"{name}=(\d+)", str(refusal.value))[1])
    assert plan_of(**given | {name: nearest}).settings[name] == nearest


def test_a_context_beyond_the_ram_is_refused(plan_of, monkeypatch):
    monkeypatch.setattr(hardware, "ram", lambda: hardware.Ram(*[400 << 20] * 3))
    with pytest.raises(ValueError, match=r"MiB of RAM, and there are 400 MiB; n_ctx=\d+"):
        plan_of(n_ctx=1 << 21, n_gpu_layers=0)


def test_a_dense_model_gets_the_layers_that_fit(smollm2, emulate, plan_of):
    emulate(vram_mib=150)
    plan = plan_of(smollm2)
    assert plan.placement == "partly-on-gpu" and 0 < plan.settings["n_gpu_layers"] < 30
    emulate(vram_mib=2048)
    assert plan_of(smollm2).placement == "all-on-gpu"


def test_a_split_model_gets_the_same_plan(model, emulate, plan_of, tmp_path):
    emulate(vram_mib=160)
    assert plan_of(fixtures.split(model, tmp_path / "split.gguf")[0]).settings == plan_of().settings


def test_a_gpu_that_the_build_cannot_use_is_pointed_out(plan_of, monkeypatch):
    monkeypatch.setattr(gpu_advice, "gpu_vendor", lambda: "NVIDIA")
    with pytest.warns(RuntimeWarning, match="CUDA"):
        assert plan_of().placement == "cpu"


def test_the_probe_is_remembered(emulate, monkeypatch):
    emulate(link_gbps=5)
    assert Machine.here().rates.link_gbps == pytest.approx(5, rel=0.1)
    monkeypatch.delattr(rates, "measure_cpu")
    assert Machine.here().rates.link_gbps == pytest.approx(5, rel=0.1)


def test_a_fast_link_with_a_slow_cpu_gets_the_upload_cache(emulate, model, monkeypatch):
    emulate(vram_mib=130)
    monkeypatch.setattr(
        Machine,
        "probe",
        lambda _: costs.Rates(4, 3, 2, 9, 50, 12, 448, 30, 1, 10, hand_over_us=30),
    )
    with Llama(model, verbose=False) as llm:
        assert llm.plan.placement == "upload-cache" and llm.plan.settings["use_mmap"] is False


def test_container_limits_count(tmp_path, monkeypatch):
    (group := tmp_path / "sys/fs/cgroup/app").mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/app/worker\n")
    (group / "cpu.max").write_text("300000 100000\n")
    (group / "memory.max").write_text(f"{1 << 28}\n")
    (group.parent / "cpu.max").write_text("max 100000\n")
    monkeypatch.setattr(hardware, "SYSTEM", tmp_path)
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert hardware.usable_cores() == 3 and hardware.ram().total == 1 << 28
    (group / "memory.current").write_text(f"{200 << 20}\n")
    (group / "memory.stat").write_text(
        f"anon 1\ninactive_file {30 << 20}\nactive_file {10 << 20}\n"
    )
    assert hardware.ram().available == (256 - 200 + 40) << 20


def test_windows_without_performance_counters_has_no_swap(monkeypatch):
    monkeypatch.setattr(hardware.psutil, "swap_memory", mock.Mock(side_effect=RuntimeError))
    assert hardware.ram().with_swap == hardware.ram().total


@pytest.mark.extended
def test_the_printed_call_loads_the_plan(model, emulate):
    emulate(vram_mib=160)
    result = run_command("plan", "-m", model, "--json")
    report = json.loads(result.stdout)
    assert report["kind"] == "modelled" and {row["placement"] for row in report["predicted"]} == {
        "hybrid",
        "layer-split",
        "upload-cache",
    }
    server, _ = server_flags.parse(shlex.split(report["server"])[2:])
    assert setting_flags.given(server).arguments() == report["settings"]
    assert server.drafter == "mtp" and report["settings"]["moe_cache_hybrid"]
    with eval(report["python"]) as llm:
        assert llm.plan.settings == report["settings"]

    tuned = json.loads(run_command("plan", "-m", model, "--tune", "--json").stdout)
    assert len(tuned["tuned"]) > 2 and "--tune" in tuned["reason"]
    with Llama(model, verbose=False) as llm:
        assert llm.plan.settings == tuned["settings"]


# A child's peak starts at its parent's size, so a small process stands between pytest and it.
PEAK_OF_A_COMMAND = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's peak of memory")
@pytest.mark.extended
def test_planning_for_a_described_machine_reads_no_weights(tmp_path):
    path = qwen_shape.write_hollow(tmp_path / "qwen.gguf")
    assert path.stat().st_size > 21e9 and read_facts(path).n_layer == 40
    flags = ["--vram-mib", "8192", "--link-gbps", "7", "--ram-mib", "32000", "--json"]
    result = run_python(PEAK_OF_A_COMMAND, *LLAMAHYBRID, "plan", "-m", path, *flags)
    report = json.loads(result.stdout)
    assert int(result.stderr.split()[-1]) < 1.5 * 2**20  # KiB; the probe's experts are most of it
    assert report["placement"] == "hybrid" and 4000 < report["settings"]["moe_cache_mib"] < 5000


def test_prompts_get_a_large_batch_and_pinned_experts_where_there_is_room(
    emulate, plan_of, monkeypatch
):
    emulate()
    settings = plan_of(moe_cache_mib=20).settings
    assert (settings["n_ubatch"], settings["use_mmap"]) == (4096, False)
    assert plan_of(moe_cache_mib=20, n_batch=256).settings["n_batch"] == 256
    monkeypatch.setattr(hardware, "ram", lambda: hardware.Ram(1 << 34, 1 << 20, 1 << 34))
    plan = plan_of(moe_cache_mib=20)
    assert "use_mmap" not in plan.settings and "too short to pin" in plan.reason

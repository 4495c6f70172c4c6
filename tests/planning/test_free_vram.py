"""VRAM that other programs hold is not free, although CUDA on Windows says that it is."""

import json
import sys

import pytest
from support import nvml
from support.processes import run_command, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it stands in for a Linux library")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return nvml.build(tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1")


@pytest.fixture
def others_leave(library, emulate, monkeypatch):
    """others_leave(mib) holds for the processes that start afterwards."""
    emulate(vram_mib=500, devices=2)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent), prepend=":")
    return lambda mib: monkeypatch.setenv(nvml.FREE_MIB, str(mib))


FREE_MIB = f"""
import os, sys, llamahybrid
for os.environ["{nvml.FREE_MIB}"] in ("300", "900"):
    with llamahybrid.Llama(sys.argv[1], verbose=False, n_ctx=256) as llm:
        print([llm.plan.memory[name]["free"] for name in ("Emulated0", "Emulated1")])
"""


def test_the_plan_takes_the_lower_figure_for_the_card_that_nvml_knows(others_leave, tiny):
    printed = run_python(FREE_MIB, tiny("qwen3moe")).stdout.splitlines()
    assert list(map(json.loads, printed)) == [[300, 500], [500, 500]]


def test_the_server_lists_its_devices_without_a_model(others_leave):
    others_leave(1)
    assert "(500 MiB, 1 MiB free)" in run_command("serve", "--list-devices").stdout


@pytest.mark.extended
def test_the_servers_cache_counts_other_programs(others_leave, tiny):
    others_leave(1)
    by_hand = ["--fit", "off", "-ngl", 99, "-cmoe", "--moe-cache-hybrid", "--moe-cache-mib", 8]
    refusal = run_command("serve", "-m", tiny("mixed-types"), "--port", 0, *by_hand)
    assert refusal.returncode and "on Emulated0, which has 1 MiB free" in refusal.stderr

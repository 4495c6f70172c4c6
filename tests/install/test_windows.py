"""The Windows build, under Wine, does what Linux's does. scripts/check-windows runs these."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from support import ROOT, nvml
from support.mappings import mapped_kib
from support.processes import DIRECT, LLAMAHYBRID, http_server, metrics

from llamahybrid import Profile
from llamahybrid._planning import hardware

pytestmark = pytest.mark.wine
PYTHON = ["wine", os.environ.get("WINDOWS_PYTHON")]
PACKAGE = os.environ.get("WINDOWS_PACKAGE")
# The two builds round differently, so the reply must have no near-tie: each token leads by 1.4 or more.
# Granite's own system prompt holds the day's date.
SYSTEM = "Repeat the user's words exactly."
QUESTION = "Good morning in Japanese is おはよう, and in French it is bonjour."
ASK = ["-sys", SYSTEM, "-p", QUESTION, "-n", "32", "--temp", "0"]
CACHE = ["--moe-cache-hybrid", "--moe-cache-mib", "200", "-c", "512", "-t", "2", "-fa", "on"]

NO_FILES = dict.fromkeys(["stdin", "stderr"], subprocess.DEVNULL)  # Python under Wine refuses one


@pytest.fixture(autouse=True)
def elsewhere(emulate, tmp_path, monkeypatch):
    emulate()
    monkeypatch.chdir(tmp_path)


def on_windows():
    return os.environ | {"PYTHONPATH": f"Z:{PACKAGE}"}


def output(command, environment=None):
    result = subprocess.run(command, env=environment, input=b"", capture_output=True, timeout=600)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result.stdout.decode().replace("\r\n", "\n")


def answer(url):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 32}
    with DIRECT.open(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def test_chat_gives_linuxs_text_and_profile(granite, tmp_path):
    chat = ["chat", "-m", granite, *ASK, *CACHE]
    chat += ["--moe-cache-upload-mib", "4", "--moe-cache-profile"]
    for _ in ("cold", "from the profile"):
        expected = output([*LLAMAHYBRID, *chat, "linux.moeprof"])
        found = output([*PYTHON, "-m", "llamahybrid", *chat, "Zoë/模型.moeprof"], on_windows())
        assert found == expected and not found.isascii()
    windows, linux = (
        Profile.load(tmp_path / name) for name in ("Zoë/模型.moeprof", "linux.moeprof")
    )
    # The router has near-ties too, each of which moves a token's whole weight to another expert.
    assert abs(windows.scores - linux.scores).sum() < 0.03 * linux.scores.sum()


def test_the_server_gives_linuxs_text_and_keeps_its_profile(granite, tmp_path):
    serve = ["serve", "-m", granite, *CACHE]
    serve += ["--moe-cache-upload-mib", "4", "--moe-cache-profile"]
    with http_server([*LLAMAHYBRID, *serve, "linux.moeprof"]) as url:
        expected = answer(url)
    command = [*PYTHON, "-m", "llamahybrid", *serve, "Zoë/模型.moeprof"]
    with http_server(command, env=on_windows(), **NO_FILES) as url:
        assert answer(url) == expected
        cold = metrics(url)["moe_cache_hits_total"]
        deadline = time.monotonic() + 120
        while not (tmp_path / "Zoë/模型.moeprof").exists():  # it is saved once a minute
            assert time.monotonic() < deadline and answer(url)
    with http_server(command, env=on_windows(), **NO_FILES) as url:
        assert answer(url) and metrics(url)["moe_cache_hits_total"] > cold > 0


def test_interleaved_weights_give_linuxs_text(granite, monkeypatch):
    monkeypatch.delenv("LLAMAHYBRID_EMULATE")  # only a machine without a GPU makes the copy
    chat = ["chat", granite, *ASK, "-c", "512"]
    found = output([*PYTHON, "-m", "llamahybrid", *chat], on_windows())
    assert found == output([*LLAMAHYBRID, *chat]) != ""


def test_experts_come_from_disk(granite):
    chat = ["chat", granite, *ASK, "-ngl", "0", "-c", "512"]
    expected = output([*PYTHON, "-m", "llamahybrid", *chat], on_windows())
    found = output([*PYTHON, "-m", "llamahybrid", *chat, "--moe-ram-mib", "100"], on_windows())
    assert found == expected != ""


HOLD_OPEN = """
import sys, llamahybrid
with llamahybrid.Llama(sys.argv[1], verbose=False, n_gpu_layers=0, moe_ram_mib=float(sys.argv[2])) as llm:
    llm("Hello", max_tokens=2)
    try:
        open(sys.argv[1], "r+b").close()
        print("writable", flush=True)
    except PermissionError:
        print("protected", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("ram_mib", [0, 0.2])
def test_a_file_that_is_read_directly_is_neither_mapped_nor_writable(ram_mib, tiny, tmp_path):
    path = shutil.copy(tiny("qwen3moe"), tmp_path / "m.gguf")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [*PYTHON, "-c", HOLD_OPEN, path, str(ram_mib)]
    with subprocess.Popen(command, env=on_windows(), **pipes) as python:
        access = python.stdout.readline().strip()
        assert access, python.stderr.read()
        assert (mapped_kib(path, python.pid) is None) == bool(ram_mib)
        assert access == b"protected" or not ram_mib


def test_partly_pinned_experts_give_the_same_text(granite):
    chat = [*PYTHON, "-m", "llamahybrid", "chat", granite, *ASK, *CACHE]
    chat += ["--moe-cache-profile", "none", "--moe-pinned-mib"]
    assert output([*chat, "300"], on_windows()) == output([*chat, "9000"], on_windows()) != ""


def test_the_plan_counts_the_vram_that_other_programs_hold(tiny):
    system_folder = Path(os.environ["WINEPREFIX"], "drive_c/windows/system32")
    nvml.build(system_folder / "nvml.dll", "x86_64-w64-mingw32-gcc-posix")
    code = "import sys, llamahybrid; print(llamahybrid.Llama(sys.argv[1]).plan.memory['Emulated0']['free'])"
    environment = on_windows() | {nvml.FREE_MIB: "300"}
    assert output([*PYTHON, "-c", code, tiny("qwen3moe")], environment) == "300\n"


def test_windows_tells_its_cores_and_its_commit_limit():
    code = (
        "from llamahybrid._planning import windows as w; "
        "print(w.performance_cores(), w._memory_status().ram, w.committable())"
    )
    n_cores, ram, committable = map(int, output([*PYTHON, "-c", code], on_windows()).split())
    assert hardware.usable_cores() <= n_cores <= os.cpu_count()
    assert ram == pytest.approx(psutil.virtual_memory().total, rel=0.01) and committable > 0


def test_a_stand_in_for_a_model_takes_no_room(tmp_path):
    code = "import pathlib, llamahybrid._formats.files as f; f.write_sparse(pathlib.Path('m'), b'a', 1 << 34)"
    output([*PYTHON, "-c", code], on_windows())
    assert (size := (tmp_path / "m").stat()).st_size == 1 << 34 and size.st_blocks < 1000


def test_doctor_and_planning_work(granite):
    llamahybrid = [*PYTHON, "-m", "llamahybrid"]
    assert "Windows" in output([*llamahybrid, "doctor"], on_windows())
    plan = output(
        [*llamahybrid, "plan", "-m", granite, "--vram-mib", "700", "--json"], on_windows()
    )
    assert json.loads(plan)["placement"] == "hybrid"


def test_the_check_of_a_release_wheel_passes():
    assert "ok" in output([*PYTHON, ROOT / "tests/wheel_check.py"], on_windows())

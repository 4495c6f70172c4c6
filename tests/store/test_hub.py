"""Choosing and downloading a model, against a hub on loopback."""

import json
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
from support.hub import Conduct, mock_hub
from support.processes import LLAMAHYBRID, heed_ctrl_c, run_command, run_python

from llamahybrid._store import hub
from llamahybrid._store.repository import Repository

DOWNLOAD = "import sys; from llamahybrid._store import hub; print(hub.download_named(sys.argv[1]))"
MIB = 1 << 20


@pytest.mark.parametrize(
    ("files", "quant", "chosen"),
    [
        ("dspark-Q4_K_M mmproj-Q4_K_M mtp-Q4_K_M model-Q4_K_M", "", "model-Q4_K_M"),
        ("m-Q4_K_M-imat m-Q8_0", "", "m-Q4_K_M-imat"),
        ("m-F16 m-Q8_0", "", "m-Q8_0"),
        ("m-IQ2_S m-F16 imatrix", "", "m-F16"),
        ("m-BF16 model.F16", ":f16", "model.F16"),
        ("m_q4_0 m_iq4_0", ":Q4_0", "m_q4_0"),
        (
            "imatrix/m-Q2_K-00002-of-00002 imatrix/m-Q2_K-00001-of-00002",
            ":Q2_K",
            "imatrix/m-Q2_K-00001-of-00002",
        ),
        ("m-IQ4_K_M", ":K_M", None),
        ("m-IQ4_K_M", ":Q4_K_M", None),
    ],
)
@pytest.mark.filterwarnings("ignore:a/b has no Q4_K_M")
def test_a_file_is_chosen_as_llama_cpp_chooses(files, quant, chosen, monkeypatch):
    monkeypatch.setattr(
        Repository, "files", lambda _: {f"{name}.gguf": 0 for name in files.split()}
    )
    monkeypatch.setattr(Repository, "fetch", lambda _, shards: shards[0])
    if chosen:
        assert hub.download_named(f"a/b{quant}") == f"{chosen}.gguf"
    else:
        with pytest.raises(ValueError, match="it has m-IQ4_K_M"):
            hub.download_named(f"a/b{quant}")


@pytest.fixture
def large(tmp_path):
    (path := tmp_path / "large").write_bytes(random.Random(0).randbytes(25 * MIB))
    return path


@pytest.mark.skipif(sys.platform == "win32", reason="it signals")
@pytest.mark.parametrize("damaged", [False, True])
def test_a_download_goes_on_after_ctrl_c(damaged, large, tmp_path):
    conduct = Conduct(last_byte=15 * MIB, stall=threading.Event())
    with mock_hub({"m.gguf": large}, tmp_path / "hub", conduct) as environment:
        command = [*LLAMAHYBRID, "chat", "-hf", "a/b"]
        with subprocess.Popen(
            command, env=environment, preexec_fn=heed_ctrl_c, stderr=subprocess.DEVNULL
        ) as chat:
            while not (
                kept := [path for path in tmp_path.rglob("*.partial") if path.stat().st_size]
            ):
                assert chat.poll() is None
                time.sleep(0.05)
            chat.send_signal(signal.SIGINT)
        conduct.stall.set()
        conduct.last_byte = None
        if damaged:
            kept[0].write_bytes(b"x" * MIB)
            assert "damaged" in run_python(DOWNLOAD, "a/b", env=environment).stderr
        path = run_python(DOWNLOAD, "a/b", env=environment).stdout.strip()
    assert (tmp_path / path).read_bytes() == large.read_bytes()
    assert chat.returncode == 130 and conduct.starts[1] > 0 and len(conduct.starts) == 2 + damaged


@pytest.mark.extended
def test_a_connection_that_keeps_dropping_gets_one_line(large, tmp_path):
    with mock_hub({"m.gguf": large}, tmp_path / "hub", Conduct(last_byte=MIB)) as environment:
        result = run_command(
            "chat", "-hf", "a/b", env=environment | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        )
    (said,) = result.stderr.splitlines()
    assert "cannot download m.gguf" in said


def test_a_quant_from_an_older_commit_is_found_offline(tiny, tmp_path):
    files, conduct = {"m-Q8_0.gguf": tiny("gpt-oss"), "m-Q4_K_M.gguf": tiny("qwen3moe")}, Conduct()
    with mock_hub(files, tmp_path / "hub", conduct) as environment:
        older = run_python(DOWNLOAD, "a/b:Q8_0", env=environment).stdout
        conduct.commit = "1" * 40
        assert conduct.commit in run_python(DOWNLOAD, "a/b", env=environment).stdout
    assert run_python(DOWNLOAD, "a/b:Q8_0", env=environment).stdout == older != ""


def test_the_servers_hub_flags_are_obeyed(tiny, tmp_path):
    files = {
        "m-Q4_K_M.gguf": tiny("gpt-oss"),
        "other.gguf": tiny("qwen3moe"),
        "d-Q2_K.gguf": tiny("scaled"),
    }
    conduct, answer = Conduct(token="hf_secret"), tmp_path / "launch.json"

    def launch(*flags):
        command = [
            sys.executable,
            "-m",
            "llamahybrid._cli.server_command",
            answer,
            "-hf",
            "a/b",
            *flags,
        ]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        return result.stderr if result.returncode else " ".join(json.loads(answer.read_text())[0])

    with mock_hub(files, tmp_path / "hub", conduct) as environment:
        (said,) = launch().splitlines()
        assert "is gated" in said and "HF_TOKEN" in said
        assert "not in the cache" in launch("-hft", "hf_secret", "--offline") and not conduct.starts
        line = launch("-hft", "hf_secret", "-hff", "other.gguf", "-hfd", "a/b:Q2_K")
        assert (
            "other.gguf" in line
            and "d-Q2_K.gguf" in line
            and "hf_secret" not in line
            and " -hf" not in line
        )
        assert "other.gguf" in launch("--offline", "-hff", "other.gguf")

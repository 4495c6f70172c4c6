"""Choosing and downloading a model, against a hub on loopback."""

import json
import random
import signal
import subprocess
import sys
import threading

import pytest
from support.hub import Conduct, mock_hub
from support.processes import LLAMAHYBRID, heed_ctrl_c, run_command

from llamahybrid._store import hub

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
        ("m-UD-Q6_K m-Q6_K-00001-of-00002", ":Q6_K", "m-Q6_K-00001-of-00002"),
        ("m-UD-Q6_K m-Q8_0", ":Q6_K", "m-UD-Q6_K"),
        ("m-imatrix m-imatrix-IQ4_XS", "", "m-imatrix-IQ4_XS"),
        ("base-Q8_0 instruct-Q8_0", ":instruct-Q8_0", "instruct-Q8_0"),
        ("m-IQ4_K_M", ":K_M", None),
        ("m-IQ4_K_M", ":Q4_K_M", None),
    ],
)
def test_a_file_is_chosen_as_llama_cpp_chooses(files, quant, chosen):
    models = hub.models_among([f"{name}.gguf" for name in files.split()])
    if chosen:
        assert hub.choose("a/b", quant[1:], models) == f"{chosen}.gguf"
    else:
        with pytest.raises(ValueError, match="it has m-IQ4_K_M"):
            hub.choose("a/b", quant[1:], models)


@pytest.fixture
def large(tmp_path):
    (path := tmp_path / "large").write_bytes(b"GGUF" + random.Random(0).randbytes(25 * MIB))
    return path


@pytest.mark.skipif(sys.platform == "win32", reason="it signals")
@pytest.mark.parametrize("how", ["SIGINT", pytest.param("SIGKILL", marks=pytest.mark.extended)])
def test_a_stopped_download_leaves_nothing_hidden(how, large, tmp_path):
    conduct, halfway = Conduct(last_byte=24 * MIB), threading.Event()
    conduct.on_download = lambda: (halfway.set(), conduct.over.wait(60))
    with mock_hub({"m.gguf": large}, tmp_path / "hub", conduct) as environment:
        command = [*LLAMAHYBRID, "pull", "a/b"]
        with subprocess.Popen(command, env=environment, preexec_fn=heed_ctrl_c) as pull:
            assert halfway.wait(120)
            pull.send_signal(signal.Signals[how])
    rows = json.loads(run_command("list", "--json", env=environment).stdout)
    sizes = [blob.stat().st_size for blob in tmp_path.rglob("blobs/*")]
    assert [(row["path"], row["size_bytes"]) for row in rows] == [(None, n) for n in sizes if n]
    assert how == "SIGKILL" or (pull.returncode, sizes) == (130, [])


@pytest.mark.extended
def test_a_connection_that_keeps_dropping_gets_one_line(large, tmp_path):
    with mock_hub({"m.gguf": large}, tmp_path / "hub", Conduct(last_byte=MIB)) as environment:
        result = run_command(
            "chat", "-hf", "a/b", env=environment | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        )
    (said,) = result.stderr.splitlines()
    assert "cannot download m.gguf" in said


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

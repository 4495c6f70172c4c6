"""From a repository's name to a file: plan, pull, list and rm, against a hub on loopback."""

import json
import os
import re
import subprocess
import sys

import pytest
from gguf import GGMLQuantizationType as Type
from support import ROOT, drafters, fixtures
from support.hub import Conduct, mock_hub
from support.processes import LLAMAHYBRID, run_command, run_python

from devtools import qwen_shape
from llamahybrid._formats.gguf_facts import header_size
from llamahybrid._planning.quants import ENOUGH_BITS, ENOUGH_DENSE_BITS, Quant, recommended
from llamahybrid._store import hub


def ggufs_in(folder):
    return sorted(path.name for path in folder.rglob("*.gguf"))


def test_plan_compares_the_quants_from_their_headers(tmp_path):
    kinds = {"UD-IQ2_XXS": Type.IQ2_XXS, "UD-Q4_K_M": Type.Q4_K, "Q8_0": Type.Q8_0}
    files = {
        f"Qwen3.6-{name}.gguf": qwen_shape.write_hollow(tmp_path / name, kind, kind)
        for name, kind in kinds.items()
    }
    (tmp_path / "broken").write_text("<html>")
    files["Qwen3.6-Q5_0.gguf"] = tmp_path / "broken"
    machine = ["--vram-mib", 8192, "--ram-mib", 12000, "--disk-gbps", 0.5]
    with mock_hub(files, tmp_path / "hub", conduct := Conduct()) as environment:
        report = json.loads(run_command("plan", "a/b", *machine, "--json", env=environment).stdout)
    broken, small, usual, large = report["quants"]
    assert "not a GGUF" in broken["problem"] and report["recommended"] == "a/b:UD-IQ2_XXS"
    assert usual["size_bytes"] == files["Qwen3.6-UD-Q4_K_M.gguf"].stat().st_size
    assert [row["from_disk"] for row in (small, usual, large)] == [False, True, True]
    assert small["decode_tps"] > usual["decode_tps"] > large["decode_tps"] > 0
    assert small["placement"] == report["placement"] == "hybrid" and small["has_mtp"]
    assert [row["expert_type"] for row in (small, usual, large)] == ["IQ2_XXS", "Q4_K", "Q8_0"]
    assert usual["bits"] < ENOUGH_BITS and usual["dense_bits"] < ENOUGH_DENSE_BITS
    assert "from_pretrained('a/b', 'Qwen3.6-UD-IQ2_XXS.gguf'," in report["python"]
    assert "serve -hf a/b -hff Qwen3.6-UD-IQ2_XXS.gguf" in report["server"]
    # One vocabulary serves all three.
    with files["Qwen3.6-Q8_0.gguf"].open("rb") as file:
        one_header = header_size(file.read(1 << 24), "")
    assert one_header < conduct.n_sent < 1.5 * one_header
    assert not conduct.starts and not ggufs_in(tmp_path / "hub")


@pytest.mark.parametrize(
    ("rows", "best"),
    [
        ([(2.5, "hybrid", 0), (4.9, "hybrid", 0), (6.6, "hybrid", 0)], 1),
        ([(2.5, "hybrid", 0), (4.2, "hybrid", 0.1), (4.9, "hybrid", 0.4)], 1),
        ([(4.9, "all-on-gpu", 0), (8.5, "all-on-gpu", 0), (16, "all-on-gpu", 0)], 1),
        ([(4.9, "cpu", 0.5), (8.5, "cpu", 0.8)], 0),
    ],
)
def test_the_recommendation(rows, best):
    quants = [
        Quant("", "", 1, bits, placement=placement, disk_share=share, decode_tps=100 / bits)
        for bits, placement, share in rows
    ]
    assert recommended(quants) is quants[best]


def test_sixteen_bits_outside_the_experts_are_not_recommended():
    """As in gpt-oss-20b's repository, where every file has the same MXFP4 experts."""
    quants = [
        Quant(name, "", 1, bits, placement="hybrid", decode_tps=100 / dense, dense_bits=dense)
        for name, bits, dense in [("Q4_K_M", 4.44, 6.4), ("Q8_0", 4.63, 8.5), ("F16", 5.27, 16)]
    ]
    assert recommended(quants).name == "Q8_0"


@pytest.mark.parametrize(
    ("model", "kind", "expected"),
    [
        ("m-Q4_K_M", hub.VISION, "mmproj-F16"),
        ("F32/m-F32-00001-of-00002", hub.VISION, "mmproj-F32"),
        ("m-Q4_K_M", hub.MTP, "mtp-m-Q4_0"),
        ("m-Q8_0", hub.MTP, "mtp-m-Q8_0"),
        ("other/m-Q8_0", hub.MTP, "other/mtp-m-Q2_K"),
    ],
)
def test_the_nearest_companion_is_chosen(model, kind, expected):
    names = "mmproj-F16 mmproj-F32 mtp-m-Q4_0 mtp-m-Q8_0 other/mtp-m-Q2_K"
    files = [f"{name}.gguf" for name in names.split()]
    assert hub.companion(f"{model}.gguf", kind, files) == f"{expected}.gguf"


@pytest.fixture
def repository(tiny, tmp_path):
    shards = fixtures.split(tiny("qwen3moe"), tmp_path / "m-Q8_0.gguf")
    (tmp_path / "vision").write_text("pixels")
    files = {f"Q8_0/{shard.name}": shard for shard in shards}
    files["m-Q4_K_M.gguf"] = fixtures.write_named(tmp_path / "m.gguf", "Qwen3.6-Tiny")
    return files | {"mmproj-F16.gguf": tmp_path / "vision"}


def test_from_pretrained_brings_the_vision_file(repository, tmp_path):
    code = """
from llamahybrid import Llama
class Unloaded(Llama):
    def __init__(self, model_path, mmproj=""):
        print(mmproj[-15:])
for mmproj in (False, True, "mmproj-*"):
    Unloaded.from_pretrained("a/b", None, mmproj=mmproj)
"""
    with mock_hub(repository, tmp_path / "hub") as environment:
        result = run_python(code, env=environment)
    assert result.stdout.splitlines() == ["", "mmproj-F16.gguf", "mmproj-F16.gguf"], result.stderr


def test_pull_list_and_rm(repository, tmp_path):
    def command(*words):
        return run_command(*words, env=environment)

    with mock_hub(repository, home := tmp_path / "hub") as environment:
        first, second = command("pull", "a/b"), command("pull", "a/b:q8_0")
    assert "no MTP block" in first.stderr and "-MTP-GGUF" in first.stderr
    assert "MTP" not in second.stderr
    assert ggufs_in(home) == sorted(name.removeprefix("Q8_0/") for name in repository)
    rows = json.loads(command("list", "--json").stdout)
    assert [(row["name"], row["with"]) for row in rows] == [
        ("a/b:Q8_0", ["vision"]),
        ("a/b:Q4_K_M", ["vision"]),
    ]
    assert rows[1]["path"] == first.stdout.splitlines()[0]

    assert command("rm", "A/B:Q8_0").returncode == 0
    assert ggufs_in(home) == ["m-Q4_K_M.gguf", "mmproj-F16.gguf"]
    assert len(list(home.rglob("blobs/*"))) == 2
    (theirs := next(home.rglob("mmproj*")).with_name("model.safetensors")).write_text("x")
    assert command("rm", "a/b").returncode == 0
    assert not ggufs_in(home) and not list(home.rglob("blobs/*")) and theirs.exists()
    assert "No model" in command("list").stdout


def test_the_mtp_and_vision_files_reach_the_server_and_python_finds_the_model(tiny, tmp_path):
    files = {"m-Q4_K_M.gguf": tiny("qwen35moe"), "mmproj-F16.gguf": tiny("scaled")}
    files["mtp-m-Q8_0.gguf"] = drafters.mtp_alone(tiny("mtp"), tmp_path / "mtp.gguf")

    def launch(*flags):
        module = [sys.executable, "-m", "llamahybrid._cli.server_command", tmp_path / "line"]
        subprocess.run([*module, "a/b", *flags], env=environment, check=True)
        return " ".join(json.loads((tmp_path / "line").read_text())[0])

    with mock_hub(files, tmp_path / "hub") as environment:
        assert "mmproj-F16" not in launch("--no-mmproj")
        line = launch()
        chat = run_command("chat", "a/b", "-p", "Hi", "-n", 4, env=environment, errors="replace")
    assert all(part in line for part in ("mmproj-F16.gguf", "mtp-m-Q8_0.gguf", "--alias a/b"))
    assert "drafter mtp (mtp-m-Q8_0.gguf)" in chat.stderr
    code = "from llamahybrid import Llama; print(Llama.from_pretrained('a/b', 'm-*').model_path)"
    assert run_python(code, env=environment).stdout.strip().endswith("m-Q4_K_M.gguf")


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_a_terminal_sees_the_recommendation_before_the_download(repository, tmp_path):
    import pty
    import termios

    def at_a_terminal(typed):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        os.write(ours, typed)
        command = [*LLAMAHYBRID, "chat", "a/b", "-p", "Hi", "-n", "1"]
        streams = {"stdin": theirs, "stderr": theirs, "stdout": subprocess.DEVNULL}
        with subprocess.Popen(command, env=environment, **streams) as chat:
            os.close(theirs)
            shown = b""
            with os.fdopen(ours, "rb", 0) as screen, pytest.raises(OSError):  # at its end
                while part := screen.read(4096):
                    shown += part
        assert chat.returncode == 0, shown
        return shown.decode(errors="replace")

    with mock_hub(repository, tmp_path / "hub") as environment:
        shown = at_a_terminal(b"nonsense\nq8_0\n")
        assert "<- recommended" in shown and shown.count("Download which?") == 2
        assert "100%" in shown.rpartition("Download which?")[2]
        assert all("Q8_0" in name for name in ggufs_in(tmp_path / "hub"))
        assert "Download which?" not in at_a_terminal(b"")
        # The README's next example takes that quant too.
        (example,) = re.findall(r"from_pretrained\(\S+, (.*?)\)", (ROOT / "README.md").read_text())
        code = f"import llamahybrid; llamahybrid.Llama.from_pretrained('a/b', {example})"
        assert run_python(code, env=environment).returncode == 0
        assert all("Q8_0" in name for name in ggufs_in(tmp_path / "hub"))

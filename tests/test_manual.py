"""The manual's examples run, on a small model and the emulated device, and its links lead somewhere."""

import contextlib
import functools
import itertools
import re
import shlex
import shutil
import subprocess

import pytest
from support import ROOT, encoders, fixtures, vision
from support.hub import mock_hub
from support.processes import LLAMAHYBRID, http_server, run_command, run_python

from llamahybrid import _cli
from llamahybrid._tools.training import work

ADDRESS = "http://127.0.0.1:9931"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [
        shlex.split(line, comments=True)
        for line in lines
        if re.match(r"(\w+=\S+ )?llamahybrid ", line)
    ]


@pytest.fixture
def users_folder(tiny, public, emulate, tmp_path, monkeypatch):
    emulate()
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny("mtp"), "model.gguf")
    (tmp_path / "reranker.gguf").symlink_to(public("reranker"))
    vision.write_encoder(tmp_path / "mmproj.gguf")
    (tmp_path / "photo.png").write_bytes(vision.noise())
    encoders.fill_folder(tmp_path / "models", tiny("mtp"))
    (tmp_path / "app.py").write_text("print(1 + 2)\n" * 20)
    (tmp_path / "notes.md").write_text("Buy bread and milk.\n" * 20)
    (tmp_path / "hot.strata").write_bytes(fixtures.strata(4, 16, [(0, 1)]))
    with mock_hub({"Qwen3.6-35B-A3B-UD-Q4_K_M.gguf": tiny("mtp")}, tmp_path / "hub") as environment:
        yield environment


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_runs(page, users_folder):
    code = "\n".join(blocks(page, "python"))
    with contextlib.ExitStack() as stack:
        if ADDRESS in code:
            models = ["--models-dir", "models"] if 'model="embedder"' in code else ["model.gguf"]
            command = [*LLAMAHYBRID, "serve", *models, "-c", 512]
            code = code.replace(
                ADDRESS, stack.enter_context(http_server(command, stderr=subprocess.DEVNULL))
            )
        result = run_python(code, errors="replace", env=users_folder)
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(page, users_folder, known_rates, monkeypatch):
    for words in commands(page):
        if "=" in words[0]:
            monkeypatch.setenv(*words.pop(0).split("=", 1))
        if words[1] == "serve":
            with http_server(
                [*LLAMAHYBRID, *words[1:]], stderr=subprocess.DEVNULL, env=users_folder
            ):
                continue
        if words[1] == "list" or any(word.startswith("unsloth/") for word in words):
            result = run_command(
                *words[1:], input="", env=users_folder
            )  # the hub's client reads that once
            assert result.returncode == 0, result.stderr
            continue
        minutes = float(words[words.index("--minutes") + 1]) if "--minutes" in words else 1
        # 30 steps.
        monkeypatch.setattr(work, "clock", functools.partial(next, itertools.count(0, minutes * 2)))
        _cli.main(words[1:])


def test_the_servers_address_is_the_one_that_the_pages_give():
    port = re.search(r"--port PORT .*default: (\d+)", run_command("serve", "--help").stdout)[1]
    texts = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert set(re.findall(r"127\.0\.0\.1:(\d+)", texts)) == {port} and ADDRESS.endswith(port)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]

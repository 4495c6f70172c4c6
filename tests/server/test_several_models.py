"""`serve` without a model: one server for all of them."""

import dataclasses
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support import drafters, encoders, fixtures
from support.hub import mock_hub
from support.processes import LLAMAHYBRID, exchange, http_server, run_command, send
from support.protocols import clients, events_in
from support.served_prompts import ENDLESS, post

from devtools import synthetic
from llamahybrid._cli import server_command, server_router
from llamahybrid._planning import hardware
from llamahybrid._planning.costs import MIB

QUESTION = [{"role": "user", "content": "Hi"}]


def serving(*flags, **options):
    command = [*LLAMAHYBRID, "serve", "-t", 1, "--no-warmup", *flags]
    return http_server(command, stderr=subprocess.DEVNULL, **options)


def statuses(url):
    return {each["id"]: each["status"]["value"] for each in exchange(url, "v1/models")[1]["data"]}


def command_line(url, model):
    return " ".join(exchange(url, f"v1/models/{model}")[1]["status"]["args"])


@pytest.mark.extended
def test_each_model_of_a_folder_is_planned_for_its_kind_and_they_stay_loaded(
    tiny, tmp_path, emulate
):
    emulate()
    folder = encoders.fill_folder(tmp_path / "models", tiny("mtp"))
    (folder / "broken.gguf").write_bytes(b"not a model")
    flags = ["-c", 768, "--moe-cache-mib", 1, "--moe-cache-hybrid", "--cache-disk", 8]
    with serving("--models-dir", folder, *flags) as url:
        client = clients(url)[0]
        with ThreadPoolExecutor() as pool:  # the three load one after another
            body = {"model": "ranker", "query": "a", "documents": ["b", "c"]}
            ranked = pool.submit(post, url, "v1/rerank", body)
            vectors = pool.submit(client.embeddings.create, model="embedder", input="a")
            reply = client.chat.completions.create(model="chat", messages=QUESTION, max_tokens=4)
        assert reply.model == "chat" and len(vectors.result().data[0].embedding) == encoders.WIDTH
        assert len({each["relevance_score"] for each in ranked.result()["results"]}) == 2
        for flag in (
            "--moe-cache-profile",
            "--spec-type draft-mtp",
            "-c 768",
            "--cache-disk-weights",
        ):
            assert flag in command_line(url, "chat") and flag not in command_line(url, "embedder")

        with pytest.raises(openai.BadRequestError, match="GGUF"):
            client.chat.completions.create(model="broken", messages=QUESTION)
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("new")
        loaded = dict.fromkeys(["chat", "embedder", "ranker"], "loaded")
        assert statuses(url) == loaded | {"broken": "unloaded"}
        shutil.copy(tiny("qwen3moe"), folder / "new.gguf")
        post(url, "completion", {"model": "new", "prompt": "a", "n_predict": 1})
        assert client.models.retrieve("new").id == "new" and statuses(url).items() > loaded.items()


@pytest.mark.extended
def test_an_idle_model_makes_room_and_a_busy_one_ends_its_reply_first(tmp_path, emulate):
    emulate(vram_mib=1024)
    synthetic.write_hollow(tmp_path / "first.gguf", fixtures.ROOMY)
    shutil.copy(tmp_path / "first.gguf", tmp_path / "second.gguf")
    flags = ["-c", 2048, "--moe-cache-mib", 150, "--moe-cache-hybrid", "--drafter", "none"]
    alone = server_router.answer(_question(tmp_path / "first.gguf"), [*map(str, flags)])
    emulate(vram_mib=_tight_vram(alone, tmp_path / "first.gguf", flags, emulate))
    with serving("--models-dir", tmp_path, *flags) as url, ThreadPoolExecutor() as pool:
        body = {"model": "first", "prompt": "a", "n_predict": 300, "stream": True, **ENDLESS}
        with send(url, "completion", body) as stream:
            next(events := events_in(stream))
            second = pool.submit(
                post, url, "completion", body | {"model": "second", "stream": False, "n_predict": 1}
            )
            *_, last = filter(None, events)
        assert last["tokens_predicted"] == 300 and second.result()["tokens_predicted"] == 1
        assert statuses(url) == {"first": "unloaded", "second": "loaded"}


def _question(path, **loaded):
    return {"action": "plan", "arguments": ["--model", str(path)], "loaded": loaded}


def _tight_vram(alone, path, flags, emulate):
    """In MiB: enough for one such model, and not for two."""
    (needed,) = alone["memory"]["vram"].values()
    for size in range(1024, 0, -needed // MIB // 2):
        emulate(vram_mib=size)
        if "unload" in server_router.answer(_question(path, a=alone["memory"]), [*map(str, flags)]):
            return size
    raise AssertionError


def test_a_chat_model_needs_its_speed_and_one_for_embeddings_only_its_ram(
    tiny, tmp_path, emulate, known_rates, monkeypatch
):
    emulate()
    ram = dataclasses.replace(hardware.ram(), total=16_000 * MIB, available=12_000 * MIB)
    monkeypatch.setattr(hardware, "ram", lambda: ram)
    chat, embedder = tiny("mtp"), encoders.write(tmp_path / "embedder.gguf")
    small = server_router.answer(_question(embedder), [])["memory"]
    fills_vram = small | {"vram": dict.fromkeys(small["vram"], 8190 * MIB)}
    fills_ram = small | {"ram": 12_000 * MIB, "mapped": 12_000 * MIB}

    def answer(path, **loaded):
        return server_router.answer(_question(path, **loaded), [])

    assert "--embeddings" in answer(embedder, large=fills_vram)["command"]
    assert "draft-mtp" in answer(chat, small=small)["command"]
    assert answer(chat, small=small, large=fills_vram) == {"unload": ["large", "small"]}
    assert answer(embedder, large=fills_ram) == {"unload": ["large"]}
    assert "absent.gguf" in answer("absent.gguf")["error"]


@pytest.mark.extended
def test_it_offers_what_list_shows(tiny, tmp_path):
    files = {"model-Q4_K_M.gguf": tiny("qwen35moe"), "mtp-model-Q4_K_M.gguf": tmp_path / "mtp.gguf"}
    drafters.mtp_alone(tiny("mtp"), tmp_path / "mtp.gguf")
    with mock_hub(files, tmp_path / "hub") as environment:
        assert run_command("pull", "some/model", env=environment).returncode == 0
    (listed,) = json.loads(run_command("list", "--json", env=environment).stdout)
    with serving("-c", 512, env=os.environ | environment) as url:
        client = clients(url)[0]
        assert [each.id for each in client.models.list()] == [listed["name"]]
        client.chat.completions.create(model="some/model", messages=QUESTION, max_tokens=1)
        assert client.models.retrieve(listed["name"]).id == listed["name"]
        assert "mtp-model-Q4_K_M.gguf" in command_line(url, "some/model")


def test_a_server_of_one_model_describes_it(scripted):
    assert clients(scripted)[0].models.retrieve("chain").id == "chain"


def test_a_flag_for_one_model_is_refused():
    with pytest.raises(ValueError, match="--mmproj is for one model"):
        server_command.launch(["--mmproj", "a.gguf"])


def test_a_reranker_whose_scores_would_be_wrong_is_refused(tmp_path):
    path = encoders.write(tmp_path / "ranker.gguf", ranks=True, has_pooler=False)
    with pytest.raises(ValueError, match="pooler"):
        server_command.launch(["-m", str(path), "--rerank"])

"""Training and tuning a drafter, end to end, on a model whose text counts upwards."""

import functools
import itertools
import json
from unittest import mock

import numpy as np
import pytest
import torch
from support import drafters
from support.drafters import drafts_of
from support.probe import random_tokens, relative_error

from devtools import synthetic
from llamahybrid import DraftConfig, _cli
from llamahybrid._drafting.source import identify
from llamahybrid._engine.runner import Runner
from llamahybrid._formats import tensor_data
from llamahybrid._formats.dlra import Lora
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._native import devices
from llamahybrid._tools.training import copying, eagle, prompts, work, writer


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """After a token it favours the next of the 128 ASCII ones."""
    table = np.random.default_rng(0).standard_normal((320, 64), dtype=np.float32)

    def values(name, dimensions, rng):
        if name == "output.weight":
            return np.concatenate(
                [np.roll(table[:128], 1, axis=0) / 3, np.zeros((192, 64), np.float32)]
            )
        return (
            table
            if name == "token_embd.weight"
            else synthetic.random_values(name, dimensions, rng) / (1 if "norm" in name else 3)
        )

    synthetic.write_model(
        path := tmp_path_factory.mktemp("counting") / "model.gguf",
        synthetic.Shape("qwen3moe"),
        values=values,
    )
    return path


@pytest.fixture
def draft(monkeypatch, capsys):
    """Runs `llamahybrid draft`, on a clock by which every step takes a second."""
    monkeypatch.setattr(work, "clock", itertools.count().__next__)

    def run(*arguments):
        _cli.main(["draft", *map(str, arguments)])
        return json.loads(capsys.readouterr().out or "null")

    return run


@pytest.mark.extended
def test_a_trained_drafter_is_accepted_and_a_lora_mends_a_poor_one(
    counting, draft, tmp_path, monkeypatch
):
    good, poor, lora, text = (
        tmp_path / name for name in ("good.gguf", "poor.gguf", "mine.dlra", "text.txt")
    )
    evaluate = functools.partial(
        draft, "eval", "-m", counting, "--json", "--prompts", 4, "-n", 48, "--drafter"
    )
    draft("train", "-m", counting, "-o", good, "--minutes", 30)
    passes = mock.Mock()
    run = Runner.decode
    monkeypatch.setattr(Runner, "decode", lambda *arguments: (passes(), run(*arguments))[1])
    monkeypatch.setattr(
        devices, "now", lambda: passes.call_count
    )  # a pass of the model takes a second
    report = evaluate(good)
    assert report["acceptance_by_position"][0] > 0.8 and report["tokens_per_verification"] > 3
    assert report["kind"] == "measured" and report["plain_tps"] == 1 and report["speed_ratio"] > 1.5

    text.write_text("Some text of the user's.\n" * 100)
    draft("train", "-m", counting, "-o", poor, "--minutes", 0.5)
    draft("tune", "-m", counting, "--drafter", poor, "--text", text, "-o", lora, "--minutes", 4)
    assert evaluate(poor, "--drafter-lora", lora)["accepted"] > 1.12 * evaluate(poor)["accepted"]
    assert Lora.load(lora).pairs[0][0].shape == (4, 128)
    assert {path.name for path in tmp_path.iterdir()} == {
        "good.gguf",
        "poor.gguf",
        "mine.dlra",
        "text.txt",
    }


@pytest.mark.parametrize("stop_at", [20, 45])  # while writing, and while training
@pytest.mark.extended
def test_a_run_resumes_after_ctrl_c(stop_at, counting, draft, monkeypatch, tmp_path):
    ticks = itertools.count()

    def clock():
        if (tick := next(ticks)) == stop_at:
            raise KeyboardInterrupt
        return tick

    monkeypatch.setattr(work, "clock", clock)
    command = "train", "-m", counting, "-o", (output := tmp_path / "drafter.gguf"), "--minutes", 1
    with pytest.raises(SystemExit, match="130"):
        draft(*command)
    assert not output.exists()
    with pytest.raises(SystemExit, match="another model or text"):
        draft(*command, "--text", __file__)
    draft(*command)
    assert output.exists() and next(ticks) < 60 + 10


@pytest.mark.parametrize("with_lora", [False, True])
def test_llama_cpp_runs_the_exported_file_as_the_trainer_does(with_lora, tiny, load, tmp_path):
    torch.manual_seed(0)
    facts, path = read_facts(tiny("qwen35moe")), tmp_path / "drafter.gguf"
    eagle.Eagle.untrained(eagle.Design.for_model(facts)).save(
        path, tiny("qwen35moe"), facts, tensor_data.Type.F32
    )
    model = eagle.Eagle.load(identify(path, facts))
    if with_lora:
        model.add_lora(4)
        for weights in model.lora.values():
            torch.nn.init.normal_(weights, std=0.1)
        model.trained_lora().save(tmp_path / "a.dlra")
    llm = load(
        "qwen35moe",
        draft=DraftConfig(path, drafter_lora_path=tmp_path / "a.dlra" if with_lora else None),
    )
    llm.eval(tokens := random_tokens(50))
    drafter = llm._drafters.own.proposers[0]
    found = drafter.propose(llm._drafters.source, 7, 2)
    state = torch.from_numpy(drafter.network.states(1).copy())

    embeddings = torch.from_numpy(
        tensor_data.values(facts.tensors["token_embd.weight"], [*tokens[1:], 7, found[0]])
    )
    with torch.no_grad():
        first, second = model(embeddings, torch.from_numpy(drafter.states.get(0, 51)), depth=2)
        assert (
            relative_error(model.norm("output_norm", state)[0].numpy(), second[-1].numpy()) < 1e-4
        )
    head = tensor_data.values(facts.head)
    assert found == [(head @ each.numpy()).argmax() for each in (first[-2], second[-1])]


def test_a_new_drafter_copies_tokens_that_it_has_never_seen():
    torch.manual_seed(0)
    table, tokens = torch.randn(2000, 512), torch.randperm(2000)[:40].repeat(2)
    inputs = torch.cat([table[tokens], torch.randn(80, 1024)], dim=1)
    model = eagle.Eagle.untrained(eagle.Design([0, 1, 2], 512, 5, 5, 64, 16, 512))
    head = table / 512**0.5

    def share_of_the_repeat_guessed():
        (output,) = model(table[tokens[1:-1]], inputs[:-2])
        return ((output @ head.T).argmax(1) == tokens[2:])[40:].float().mean()

    assert share_of_the_repeat_guessed() < 0.1
    copying.build_in(model, table, head, inputs, torch.ones(1536), torch.ones(512))
    assert share_of_the_repeat_guessed() > 0.8


def test_fitted_clusters_beat_round_robin(counting, draft, load, tmp_path):
    command = "cluster", "-m", counting, "--minutes", 1, "--size", 16, "--json"
    baseline, fitted = draft(*command, "--method", "round-robin"), draft(*command)
    assert (
        fitted["top_token_kept"] > max(0.9, baseline["top_token_kept"])
        and fitted["share_of_bytes"] <= 0.15
    )
    config = DraftConfig(
        drafters.eagle3(tmp_path / "a.gguf"), mtp_cluster_vocab_threshold=1, mtp_cluster_size=16
    )
    llm = load(counting, draft=config)
    assert llm.plan.features["clustered head"].active and drafts_of(llm, "x")


def test_an_architecture_without_layer_inputs_is_refused_before_any_work(draft, tmp_path):
    shapes = drafters.blocks(4, []) | {"token_embd": (320, 64)}
    model = drafters.write(tmp_path / "model.gguf", "qwen2", {"block_count": 4}, shapes)
    with pytest.raises(SystemExit, match="the qwen2 architecture does not expose"):
        draft("train", "-m", model, "-o", tmp_path / "drafter.gguf")
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "records",
    [
        [{"messages": [{"role": "system", "content": "x"}, {"role": "user", "content": "Où ?"}]}],
        [{"conversations": [{"from": "human", "value": "Où ?"}, {"from": "gpt", "value": "Ici."}]}],
        [
            {"role": "user", "content": [{"type": "text", "text": "Où ?"}]},
            {"role": "assistant", "content": None},
        ],
        [{"prompt": "Où ?", "completion": "Ici."}],
        [{"Role": "User", "Content": "Où ?"}],
    ],
)
@pytest.mark.parametrize("name", ["log.jsonl", "lines.JSON", "whole.json"])
def test_chat_logs_are_read_as_users_have_them(name, records, encoding, tmp_path):
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\r\n\r\n" for record in records)
    text = json.dumps(records, indent=2) if name == "whole.json" else lines
    (path := tmp_path / name).write_bytes(text.encode(encoding))
    assert prompts.sample([path], 0) == [[{"role": "user", "content": "Où ?"}]]


def test_an_instruction_keeps_its_input(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        '{"instruction": "Add.", "input": "1, 2", "output": "3"}'
    )
    assert prompts.sample([path], 0) == [[{"role": "user", "content": "Add.\n\n1, 2"}]]


def test_a_folder_is_read_and_what_is_skipped_is_named(tmp_path):
    files = {
        "a.txt": b"A",
        "sub/b.py": b"B",
        "empty.txt": b"",
        "c.png": b"\x89PNG",
        ".git/HEAD": b"C",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.warns(UserWarning, match="skipped") as caught:
        assert sorted(prompts.sample([tmp_path], 0)) == ["A", "B"]
    assert ["c.png" in str(each.message) for each in caught] == [True, False]


def test_any_amount_of_text_gives_a_bounded_sample_of_all_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_PROMPTS", 50)
    (path := tmp_path / "one-line.txt").write_text("a" * 200_000 + "b" * 200_000)
    passages = prompts.sample([path], 0)
    assert len(passages) == 50 and set(passages) == {"a" * 400, "b" * 400}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"caf\xe9 ", "not UTF-8"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "b', "line 2 of .* is cut short"),
        ("a.jsonl", b"{'prompt': 'a'}", "line 1 of .* double quotes"),
        ("a.json", b'[{"role": "Narrator", "content": "a"}]', "record 1 of .* 'Narrator'"),
        ("a.json", b'[{"question": "a"}]', 'record 1 of .* "instruction"'),
    ],
)
def test_unusable_text_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        prompts.sample([tmp_path / name], 0)


@pytest.mark.parametrize("architecture", ["qwen3moe", "merged", "scaled", "gpt-oss"])
def test_the_writer_records_what_the_model_gives(architecture, tiny, load):
    rng, opening = np.random.default_rng(0), random_tokens(20)

    def written(prompts, earlier=None):
        texts = [writer.Text(list(prompt), 1, [1], rng) for prompt in prompts]
        for request in (requests := [text.request(earlier) for text in texts]):
            request.allowance = 4
            recording._engine.add(request)
        while any(request.is_wanted for request in requests):
            recording._engine.step()
        assert [request.error for request in requests] == [None] * len(prompts)
        return texts

    llm = load(architecture, logits_all=True, flash_attn=True)
    with writer.Writer(str(tiny(architecture)), [1], verbose=False) as recording:
        (first,) = written([opening])
        for text in written([opening + random_tokens(n, n) for n in (9, 5, 9)], first):
            sample = text.sample()
            llm.reset()
            llm.eval(sample.tokens)
            expected = np.take_along_axis(llm.scores[: llm.n_tokens], sample.top_tokens, 1)
            assert relative_error(sample.top_logits, expected) < 2e-3
            alone = written([sample.tokens])[0].sample().layer_inputs[: llm.n_tokens]
            assert relative_error(np.float32(sample.layer_inputs), np.float32(alone)) < 2e-3

"""`chat`: its commands and its sampling."""

import json
import os
import sys
from unittest import mock

import pytest
from support import SAMPLES, fixtures, vision
from support.processes import run_command

from llamahybrid._cli import main
from llamahybrid._cli.chat import _turns
from llamahybrid._cli.conversation import Conversation

SAVED = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Où ?"},
    {"role": "assistant", "content": "aaa"},
]


@pytest.fixture
def chat(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Conversation(load("qwen-bytes"), None, {"max_tokens": 3, "logit_bias": {97: 100}})


def prompt_of(chat):
    return chat.llm.detokenize(
        chat.llm.input_ids[: chat.llm.n_tokens].tolist(), special=True
    ).decode()


@pytest.mark.parametrize("line", ["/halp", "/sytem Be brief.", "/?", "/", "/HELP", "/sets x 1"])
def test_a_command_is_never_sent_to_the_model(line, chat, capsys):
    chat.take(line)
    assert not chat.llm.n_tokens and "/save FILE" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "sent"),
    [("//help", "/help"), ("// a comment", "// a comment"), ("/etc/hosts is?", "/etc/hosts is?")],
)
def test_a_question_may_start_with_a_slash(line, sent, chat):
    chat.take(line)
    assert chat.turns[0]["content"] == sent


def test_system_think_save_and_load(chat, tmp_path):
    for line in ("/system Be brief.", "/think off", "Où ?", "/save my chat.json"):
        chat.take(line)
    assert json.loads((tmp_path / "my chat.json").read_bytes()) == SAVED
    for line in ("/clear", "/system none", "/think", "Hi"):
        chat.take(line)
    assert "brief" not in prompt_of(chat) and chat.turns[1]["content"] == ""  # it only thought
    for line in ('/load "my chat.json"', "Why?", "/save my chat.json"):
        chat.take(line)
    assert all(part in prompt_of(chat) for part in ("Be brief.", "Où ?", "Why?"))
    assert len(json.loads((tmp_path / "my chat.json").read_bytes())) == 5


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_conversation_loads_as_an_editor_saves_it(encoding, chat, tmp_path):
    text = json.dumps(SAVED, indent=1, ensure_ascii=False).replace("user", "User") + "\n\n"
    (tmp_path / "c.json").write_text(text, encoding, newline="\r\n")
    chat.take("/load c.json")
    assert chat.opening + chat.turns == SAVED


@pytest.mark.parametrize("text", ["My thesis.", "{}", "[1]", json.dumps(SAVED[::-1])])
@pytest.mark.parametrize("command", ["/load", "/save"])
def test_another_file_is_neither_loaded_nor_overwritten(command, text, chat, tmp_path):
    (tmp_path / "other").write_text(text)
    with pytest.raises(ValueError, match="other is not a saved conversation"):
        chat.take(f"{command} other")
    assert (tmp_path / "other").read_text() == text


def test_it_samples_as_the_gguf_recommends_unless_a_flag_says_otherwise(tmp_path):
    path = fixtures.write_named(tmp_path / "m.gguf", "m", temp=1.5, top_k=1)

    def said(*flags):
        return run_command(
            "chat", path, "-p", "Hi", "-n", 12, "-s", 1, *flags, errors="replace"
        ).stdout

    assert said() == said("--temp", 0) != said("--top-k", 40) != ""


def test_a_released_conversation_loads_and_is_saved_as_it_was(chat, tmp_path):
    for line in (f"/load {SAMPLES / 'v1.chat.json'}", "/save again.json"):
        chat.take(line)
    assert chat.opening + chat.turns == SAVED
    assert (tmp_path / "again.json").read_text("utf-8") == (SAMPLES / "v1.chat.json").read_text(
        "utf-8"
    )


def test_the_file_keeps_what_the_context_has_no_room_for(chat, tmp_path, capsys):
    loaded = [*SAVED[:2], SAVED[2] | {"reasoning_content": "Hm."}]
    (path := tmp_path / "c.json").write_text(json.dumps(loaded))
    questions = [letter * 300 for letter in "wxyz"]
    for line in ("/load c.json", *questions, "/retry", "/save c.json"):
        chat.take(line)
    assert "context is full" in capsys.readouterr().err
    assert "Be brief." in prompt_of(chat) and "Où" not in prompt_of(chat)
    saved = json.loads(path.read_bytes())
    assert saved[:3] == loaded and [each["content"] for each in saved[3::2]] == questions


def test_a_message_that_is_too_long_changes_nothing(chat, capsys):
    chat.take("Remember me.")
    before = list(chat.turns)
    with pytest.raises(ValueError, match="exceed context"):
        chat.take("x" * 2000)
    chat.take(f"/system {'x' * 2000}")
    with pytest.raises(ValueError, match="exceed context"):
        chat.take("/retry")
    assert chat.turns == before and "context is full" not in capsys.readouterr().err
    for line in ("/system none", "And now?"):
        chat.take(line)
    assert "Remember me." in prompt_of(chat)


@pytest.mark.parametrize(
    ("flags", "question"),
    [
        ("-p Q", "Q|piped"),
        ("-f a -f b -p Q -p R", "Q|R|A|B|piped"),
        ("-f a -f - -f b", "A|piped|B"),
    ],
)
def test_every_text_that_is_given_is_asked(flags, question, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).write_text(name.upper())
    reading, writing = os.pipe()
    os.write(writing, b"piped")
    os.close(writing)
    with os.fdopen(reading) as pipe, mock.patch.object(Conversation, "answer") as answer:
        monkeypatch.setattr(sys, "stdin", pipe)
        main(["chat", str(tiny("qwen3moe")), "-c", "256", *flags.split()])
    answer.assert_called_once_with(question.replace("|", "\n\n"))


def test_set_and_undo(chat, capsys):
    for line in ("/set temp 0", "/set parameter num_predict 2", "/set Top-K=3", "A", "B", "/undo"):
        chat.take(line)
    assert "max_tokens 2" in capsys.readouterr().err and len(chat.turns) == 2
    assert (chat.options["temperature"], chat.options["top_k"]) == (0, 3)
    for line in ("/set x 1", "/set top_k 0.5", "/set temp nan", "/set temp"):
        with pytest.raises(ValueError, match="takes a"):
            chat.take(line)
    chat.take("C")
    assert [each["content"] for each in chat.turns[::2]] == ["A", "C"] and "B" not in prompt_of(
        chat
    )


def test_a_file_goes_with_the_next_question(chat, tmp_path):
    (tmp_path / "my notes.txt").write_text("Buy thé.\n", "utf-16", newline="\r\n")
    for line in ("/file my notes.txt", "/undo", "/file 'my notes.txt'", "What?", "Why?"):
        chat.take(line)
    assert [each["content"] for each in chat.turns[::2]] == [
        "my notes.txt:\nBuy thé.\n\nWhat?",
        "Why?",
    ]
    files = {"--mmproj": vision.noise(), "not text": b"\1\2\3\4\0", "tokens": b"x" * 2000}
    for cause, data in files.items():
        (tmp_path / "file").write_bytes(data)
        with pytest.raises(ValueError, match=cause):
            chat.take("/file file")


def test_an_image_stays_in_a_saved_conversation(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(vision.noise())
    llm = load("qwen3moe", mmproj=vision.write_encoder(tmp_path / "mmproj.gguf"))
    chat = Conversation(llm, None, {"max_tokens": 2})
    for line in ("/file a.png", "What?", "/save c.json", "/clear", "/load c.json"):
        chat.take(line)
    (tmp_path / "a.png").unlink()
    llm.reset()
    chat.take("Why?")
    assert (llm.input_ids[: llm.n_tokens] < 0).sum() == 48


def test_lines_between_triple_quotes_are_one_question():
    lines = ['"""\n', "/exit\n", "\n", '  b"""\n', '"""c"""\n', '"""d""" is?\n', "/bye\n"]
    expected = [("/exit\n\n  b", True), ("c", True), ('"""d""" is?', True), ("/bye", False)]
    assert list(_turns(lines)) == expected
    with pytest.raises(ValueError, match="closing"):
        list(_turns(['"""a\n']))

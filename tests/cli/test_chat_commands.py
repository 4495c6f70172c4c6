"""`chat`: its commands and its sampling."""

import json

import pytest
from support import fixtures
from support.processes import run_command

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


@pytest.mark.parametrize("line", ["/halp", "/sytem Be brief.", "/?", "/", "/HELP", "/set x 1"])
def test_a_command_is_never_sent_to_the_model(line, chat, capsys):
    chat.take(line)
    assert not chat.llm.n_tokens and "/save FILE" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "sent"), [("//help", "/help"), ("/etc/hosts is?", "/etc/hosts is?")]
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

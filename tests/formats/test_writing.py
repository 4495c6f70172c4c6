"""A file is written whole, never over one of another kind, and privately if it holds the user's text."""

import contextlib
import ctypes
import os
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
from support import SAMPLES

from llamahybrid import Profile
from llamahybrid._cli import main
from llamahybrid._formats import chats, cluster_file, permissions, tensor_data
from llamahybrid._formats.dlra import Lora
from llamahybrid._formats.files import PRIVATE, replacing
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._tools.charts import figure_at
from llamahybrid._tools.training.work import Sample, Work

with_modes = pytest.mark.skipif(sys.platform == "win32", reason="it has access lists instead")


def write_gguf(architecture):
    def write(path):
        with tensor_data.writing(path, architecture) as writer:
            writer.add_tensor("a", np.ones(4, np.float32))

    return write


def write_chart(path):
    with figure_at(path, (1, 1)) as figure:
        figure.suptitle(r"a$\x$b")  # as a profile may be called


WRITERS = {
    "profile": Profile([[1]]).save,
    "lora": Lora(1, [(np.ones((1, 2)), np.ones((2, 1)))] * 6).save,
    "clusters": write_gguf(cluster_file.ARCHITECTURE),
    "drafter": write_gguf("eagle3"),
    "chat": lambda path: chats.save_conversation(path, []),
    "chart": write_chart,
}


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    path, found = tmp_path_factory.mktemp("kinds") / "file.png", {}
    for name, write in WRITERS.items():
        write(path)
        found[name] = path.read_bytes()
        path.unlink()
    return found | {
        "model": tiny("qwen3moe").read_bytes(),
        "text": b"Made with Matplotlib v3",
        "photo": b"\x89PNG\r\n\x1a\n" + bytes(50),
    }


@pytest.mark.parametrize("kind", WRITERS)
def test_a_writer_replaces_only_its_own_kind(kind, files, tmp_path):
    path = tmp_path / "file.png"
    for other in files.keys() - {kind}:
        path.write_bytes(files[other])
        with pytest.raises(ValueError, match=r"file\.png is not a .* would be lost"):
            WRITERS[kind](path)
        assert path.read_bytes() == files[other] and list(tmp_path.iterdir()) == [path]
    for replaceable in (b"", files[kind] + b" "):
        path.write_bytes(replaceable)
        WRITERS[kind](path)
        assert path.read_bytes() == files[kind]


@pytest.mark.parametrize("suffix", ["svg", "pdf"])
def test_a_chart_replaces_a_chart_and_no_other_document(suffix, tmp_path):
    write_chart(path := tmp_path / f"a.{suffix}")
    write_chart(path)
    path.write_bytes(path.read_bytes().replace(b"Matplotlib", b"A typesetter"))
    with pytest.raises(ValueError, match="not a chart"):
        write_chart(path)


@with_modes
def test_a_folder_or_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path, cause in [(tmp_path, "is a folder"), (pipe, "a pipe")]:
        with pytest.raises(ValueError, match=cause):
            Profile([[1]]).save(path)


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path, PRIVATE) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("action", ["cluster", pytest.param("train", marks=pytest.mark.extended)])
def test_a_long_job_refuses_another_models_file_before_it_starts(action, tiny, tmp_path):
    other = shutil.copy(tiny("gpt-oss"), tmp_path / "other.gguf")
    with pytest.raises(SystemExit, match="would be lost"):
        main(["draft", action, "-m", str(tiny("qwen3moe")), "-o", str(other), "--minutes", "0.01"])
    assert read_facts(other).architecture == "gpt-oss" and list(tmp_path.iterdir()) == [other]


@with_modes
def test_what_holds_the_users_text_is_private(tmp_path):
    shutil.copy(SAMPLES / "v1.chat.json", chat := tmp_path / "chat.json")
    chat.chmod(0o644)
    chats.save_conversation(chat, [])
    chats.add_to_history(tmp_path / "history", "my PIN")
    Work(tmp_path / "a.work", {}).add(Sample(*np.zeros((6, 1))))
    with replacing(tmp_path / "state", PRIVATE):  # also while it is being written
        modes = [path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")]
    assert sorted(modes) == [0o600] * 5 + [0o700]


@pytest.mark.parametrize(("error", "raises"), [(0, False), (50, False), (5, True)])
def test_windows_gets_an_access_list_of_the_user_alone(error, raises, tmp_path):
    windows = mock.Mock()
    api = windows.advapi32
    api.SetEntriesInAclW.side_effect = lambda *given: given[3].__setitem__(0, 1234) or 0
    api.SetNamedSecurityInfoW.return_value = error
    with (
        mock.patch.object(sys, "platform", "win32"),
        mock.patch.object(ctypes, "windll", windows, create=True),
        pytest.raises(OSError, match="private") if raises else contextlib.nullcontext(),
    ):
        permissions.make_private(tmp_path)
    entry, user, *access = api.BuildExplicitAccessWithNameW.call_args.args
    assert (user.value, access) == ("CURRENT_USER", [0x1F01FF, 2, 3])
    assert api.SetEntriesInAclW.call_args.args[:3] == (1, entry, None)
    name, _, parts, _, _, access_list, _ = api.SetNamedSecurityInfoW.call_args.args
    assert (name, parts.value, access_list.value) == (str(tmp_path), 0x80000004, 1234)


@pytest.mark.parametrize(
    ("sample", "entries"),
    [
        ("v1.chat-history", ["Où ?", "/save a.json"]),
        ("v1.libedit.chat-history", ["Où ?", "/save a.json"]),
        ("v2.chat-history", ["Où ?", "two\nlines"]),
    ],
)
def test_a_released_history_opens_and_grows(sample, entries, tmp_path):
    chats.add_to_history(path := shutil.copy(SAMPLES / sample, tmp_path / "history"), "a\nb")
    assert chats.load_history(path) == [*entries, "a\nb"]

"""What is typed into a terminal, and what is shown in it."""

import contextlib
import io
import json
import os
import re
import select
import signal
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from rich.console import Console
from support.processes import LLAMAHYBRID

from llamahybrid import Profile
from llamahybrid._cli import display, line_editor, main
from llamahybrid._cli.conversation import notes

STYLE = re.compile(r"\x1b\[[\d;]*m")
CLEAR = "\x1b[2J"


def shown(text, width=60):
    console = Console(file=io.StringIO(), force_terminal=True, width=width, color_system="standard")
    screen = display._Screen(console, str)
    for character in text:
        screen.add(character, False)
    screen.finish()
    return console.file.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        "<http://a/%1B[2J>",
        "Vec<String> and <b>x</b>",
        "Edit __init__.py and _a_.",
        "<div>\nA block\n</div>",
        "<!-- a comment -->",
        "[the page](http://a/b) ![c](d) a[i](x)",
        "[1]: http://a/b",
        "&amp; &#27; :smile: ~~a~~",
        r"C:\_a\*.py \(x\)",
        "src/*.py, **/*.c, a/**/b and docs/**",
        "a*b*c, 2**3 + 4**2, int *p, char* q, f(*args, **kwargs)",
        "One line\nand another",
        "1. a\n1. b",
        "| a |\n|---|\n| b | dropped |",
        f"{'>' * 30} deep",
    ],
)
def test_a_reply_is_shown_as_it_was_written(text):
    assert [line.rstrip() for line in STYLE.sub("", shown(text)).splitlines()[:-1]] == text.split(
        "\n"
    )


def test_markdown_is_still_rendered():
    text = "# Title\n\n- **One**, `two` (**three**)\n\n这是**重点**吗\n\n```python\nx = 1\n```\n\n"
    found = shown(f"{text}| a | b |\n|---|---|\n| {'z' * 70} | d |")
    assert all(f"\x1b[1m{bold}\x1b" in found for bold in ("One", "three", "重点"))
    assert not re.search(r"[#*`|]|python", found) and found.count("z") == 70


@given(
    st.lists(
        st.sampled_from([*"\x1b\x07\x9b\r\n <>[]()&#;*_`|-", "%1B", "&#27;", "a", "http://a/"])
    )
)
def test_a_reply_sends_the_terminal_nothing_but_text_and_styles(pieces):
    found = STYLE.sub("", shown("".join(pieces)))
    assert all(each == "\n" or each.isprintable() for each in found)
    assert found.count("a") >= re.sub(r"(?m)^[ >]*```+ *[\w#-]*", "", "".join(pieces)).count("a")


def test_reasoning_beside_a_piped_answer_is_text_too(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with display.showing(str) as show:
        show(CLEAR, True)
        show(CLEAR, False)
    assert tuple(capsys.readouterr()) == (f"{CLEAR}\n", r"\x1b[2J")


@pytest.mark.skipif(sys.platform == "win32", reason="no file there has such a name")
def test_names_and_notes_are_text(capsys, tmp_path):
    Profile([[1]]).save(path := str(tmp_path / f"{CLEAR}:smile:"))
    for line in (["show", path], ["compare", path], ["merge", path, "-o", path]):
        main(["profile", *line])
        assert r"\x1b[2J:smile:" in (printed := capsys.readouterr().out) and CLEAR not in printed
    notes.print(f"{CLEAR}[b]:smile:")
    assert capsys.readouterr().err == r"\x1b[2J[b]:smile:" + "\n"
    with pytest.raises(SystemExit, match=re.escape(r"\x1b[2J")):
        main(["plan", path])


@pytest.mark.skipif(sys.platform == "win32", reason="no file there has such a name")
def test_the_plan_shows_a_drafters_name_as_text(load, tiny, known_rates, tmp_path, capsys):
    (drafter := tmp_path / f"{CLEAR}.gguf").symlink_to(tiny("qwen3moe"))
    load("qwen3moe", draft=drafter, verbose=None)
    main(["plan", str(tiny("qwen3moe")), "--drafter", str(drafter)])
    assert all(r"\x1b[2J" in each and CLEAR not in each for each in capsys.readouterr())


@pytest.fixture
def on_windows(monkeypatch):
    """The standard streams, as the editor sees them."""
    monkeypatch.setattr(line_editor, "sys", system := mock.Mock(platform="win32"))
    monkeypatch.setattr(line_editor, "create_output", lambda **_: DummyOutput())
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    return system


def test_on_windows_an_unmarked_paste_is_one_turn_and_ctrl_d_leaves(on_windows, monkeypatch):
    later_reads = ["c \ud83d\ude00\r"]

    def is_a_key_waiting():
        if was_waiting := bool(later_reads):
            console.send_bytes(later_reads.pop().encode(errors="surrogatepass"))
        return was_waiting

    monkeypatch.setattr(line_editor, "msvcrt", mock.Mock(kbhit=is_a_key_waiting), raising=False)
    with create_pipe_input() as console, create_app_session(console):
        console.stdin_reader._stdin_decoder.errors = "surrogatepass"
        turns = line_editor.typed_turns()
        console.send_text("a\r\tb\r")
        assert next(turns) == "a\n\tb\nc 😀"
        console.send_text("\x04")
        assert not list(turns)


def test_on_windows_a_redirected_output_leaves_editing_to_the_console(on_windows):
    assert line_editor.is_available()
    on_windows.stdout.isatty.return_value = False
    assert not line_editor.is_available()


@contextlib.contextmanager
def chat_in_a_terminal(*arguments):
    """Yields the process, and a function that types and then waits for a text."""
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()

    def type_until(keys, text):
        os.write(ours, keys)
        seen = b""
        while not re.search(text, seen, re.DOTALL):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)

    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(
        [*LLAMAHYBRID, "chat", *map(str, arguments), "--temp", "0"],
        env=os.environ | {"TERM": "xterm", "COLUMNS": "200"},  # so that no awaited text is wrapped
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        **streams,
    ) as chat:
        try:
            type_until(b"", b"> ")
            yield chat, type_until
        finally:
            chat.kill()
            os.close(ours)
            os.close(theirs)


def test_a_paste_is_one_turn_the_arrow_key_recalls_it_and_ctrl_d_leaves(tiny, tmp_path):
    path, answered = tmp_path / "chat.json", rb"no cache\].*> "
    with chat_in_a_terminal(tiny("qwen3moe"), "-n", 2, "-c", 256) as (chat, type_until):
        type_until(b"\x1b[200~  if a:\r\n    b\r\n/exit\r\n\x1b[201~\r", answered)
        type_until(b"\x1b[A\r", answered)
        type_until(b"dropped\x03", b"leaves.*> ")
        type_until(b"c\\\rd\r", answered)
        type_until(f"/save {path}\r".encode(), b"Saved.*> ")
        type_until(b"\x04", b"")
        assert chat.wait(60) == 0
    asked = [each["content"] for each in json.loads(path.read_bytes())[::2]]
    assert asked == ["  if a:\n    b\n/exit"] * 2 + ["c\nd"]


@pytest.mark.extended
def test_chat_saves_its_profile_when_its_terminal_closes(tiny, emulate, tmp_path):
    emulate()
    cache = ["--moe-cache-mib", 1, "--moe-cache-profile", path := tmp_path / "a.moeprof"]
    with chat_in_a_terminal(tiny("qwen3moe"), "-n", 4, "-c", 256, *cache) as (chat, type_until):
        type_until(b"Hi\r", rb"hit rate.*> ")
        chat.send_signal(signal.SIGHUP)
        assert chat.wait(60) == -signal.SIGHUP
    assert Profile.load(path).scores.any()

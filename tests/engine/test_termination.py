"""The profile is saved when the terminal goes away, or the process is told to end."""

import signal
import subprocess
import sys
from unittest import mock

import pytest
from support import ROOT
from support.processes import DIRECT, LLAMAHYBRID, complete, free_port, run_python, running

from llamahybrid import Profile
from llamahybrid._cli import windows_console

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it forks, and sends signals")

# One interpreter forks each case, to spare their imports.
CASES = """
import os, signal, sys, threading, time
from llamahybrid import Llama
model, folder = sys.argv[1:]
models = []

def load(name):
    settings = {"moe_cache_mib": 0.7, "moe_cache_profile": f"{folder}/{name}.moeprof"}
    models.append(Llama(model, verbose=False, n_ctx=256, n_threads=1, **settings))
    models[-1].eval([1])

def hang_up():
    load("hang_up")
    os.kill(os.getpid(), signal.SIGHUP)
    time.sleep(60)

def loaded_on_a_thread():
    (thread := threading.Thread(target=load, args=["loaded_on_a_thread"])).start()
    thread.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)

def nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    load("nohup")
    os.kill(os.getpid(), signal.SIGHUP)

def own_handler():
    signal.signal(signal.SIGHUP, lambda *_: os._exit(7))
    load("own_handler")
    os.kill(os.getpid(), signal.SIGHUP)

def child_is_ended():
    load("child_is_ended")
    assert status_of(lambda: os.kill(os.getpid(), signal.SIGTERM)) == -signal.SIGTERM

def status_of(case):
    if not (child := os.fork()):
        case()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

signal.signal(signal.SIGHUP, signal.SIG_DFL)
print(*map(status_of, [hang_up, loaded_on_a_thread, nohup, own_handler, child_is_ended]))
"""
WINDOWS_H = """
using BOOL = int;
using DWORD = unsigned long;
#define WINAPI
enum { FALSE, TRUE, CTRL_C_EVENT = 0 };
BOOL SetConsoleCtrlHandler(BOOL (*handler)(DWORD), BOOL add);
"""
CONSOLE = """
#include "cache/profile_signals.cpp"
extern "C" int printf(const char *, ...);
static BOOL (*handler)(DWORD);
BOOL SetConsoleCtrlHandler(BOOL (*given)(DWORD), BOOL add) { handler = given; return printf("add=%d", add); }
int main() {
    for (int i = 0; i < 2; ++i) lh::save_before_termination([] { printf("saved,"); });
    for (DWORD event = 0; event < 3; ++event) { printf(" %lu:", event); printf("%d", handler(event)); }
}
"""


def test_a_program_saves_before_a_signal_that_it_does_not_handle_ends_it(tiny, emulate, tmp_path):
    emulate()
    result = run_python(CASES, tiny("qwen3moe"), tmp_path)
    assert result.stdout == f"-{signal.SIGHUP:d} -{signal.SIGTERM:d} 0 7 0\n", result.stderr
    saved = {path.stem for path in tmp_path.glob("*.moeprof") if Profile.load(path).scores.any()}
    assert saved == {"hang_up", "loaded_on_a_thread"}


@pytest.mark.extended
def test_the_server_saves_when_its_terminal_closes(tiny, emulate, tmp_path):
    emulate()
    port, path = free_port(), tmp_path / "a.moeprof"
    url = f"http://127.0.0.1:{port}"
    command = [*LLAMAHYBRID, "serve", tiny("qwen3moe"), "-c", 256, "--port", port]
    command += ["--moe-cache-hybrid", "--moe-cache-mib", 1, "--moe-cache-profile", path]
    with running(
        command,
        lambda: DIRECT.open(f"{url}/health").close(),
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as server:
        complete(url, prompt="ab", n_predict=4)
        assert not path.exists()
        server.send_signal(signal.SIGHUP)
        server.wait(60)
    assert Profile.load(path).scores.any()


def test_on_windows_ctrl_break_and_a_closing_console_save(tmp_path):
    (tmp_path / "windows.h").write_text(WINDOWS_H)
    (tmp_path / "console.cpp").write_text(CONSOLE)
    includes = ["-I.", f"-I{ROOT}/llamahybrid/csrc"]
    subprocess.run(
        ["c++", "-std=c++17", "-D_WIN32", *includes, "console.cpp"], cwd=tmp_path, check=True
    )
    assert subprocess.check_output([tmp_path / "a.out"]) == b"add=1 0:0 1:saved,0 2:saved,0"


def test_on_windows_serve_waits_for_the_server_when_the_console_closes():
    with (
        mock.patch.object(sys, "platform", "win32"),
        mock.patch.object(windows_console, "ctypes") as ctypes,
        mock.patch.object(windows_console, "time") as time,
    ):
        ctypes.WINFUNCTYPE.return_value = lambda function: function
        windows_console.outlive_child_on_close()
        handler, add = ctypes.windll.kernel32.SetConsoleCtrlHandler.call_args.args
        assert add and not handler(0) and not time.sleep.called
        assert not handler(2) and time.sleep.called

"""Signals, forks and lost servers end in an answer or an exception, never a hang."""

import concurrent.futures
import json
import subprocess
import sys
import time
import urllib.error

import pytest
from support import fixtures
from support.processes import DIRECT, LLAMAHYBRID, free_port, rpc_process, run_python, running

from llamahybrid import Profile

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it forks and signals")


def test_sigterm_ends_the_server_with_requests_running_and_queued(tiny, emulate, tmp_path):
    emulate()
    profile, port = tmp_path / "a.moeprof", free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*LLAMAHYBRID, "serve", "-m", tiny("qwen3moe"), "--port", port, "-np", 1, "-t", 1]
    command += ["--moe-cache-mib", 1, "--moe-cache-profile", profile, "-c", 32768]

    def ask(stream):
        body = {"prompt": "a", "ignore_eos": True, "stream": stream}
        try:
            return DIRECT.open(f"{url}/v1/completions", json.dumps(body).encode())
        except urllib.error.HTTPError as error:
            return error

    with (
        running(
            command, lambda: DIRECT.open(f"{url}/health").close(), stderr=subprocess.DEVNULL
        ) as server,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        try:
            replies = []
            for stream, state in [
                (False, "processing 1"),
                (False, "deferred 1"),
                (True, "deferred 2"),
            ]:
                replies.append(pool.submit(ask, stream))
                while f"requests_{state}" not in DIRECT.open(f"{url}/metrics").read().decode():
                    time.sleep(0.05)
            replies[-1].result()  # a stream gets its headers while it waits
            server.terminate()
            assert server.wait(30) == 0
        finally:
            server.kill()
    assert [each.result().status for each in replies] == [503, 503, 200]
    assert all(b"the server is stopping" in each.result().read() for each in replies)
    assert Profile.load(profile).scores.any()


FORK = """
import os, signal, sys, llamahybrid
def load():
    return llamahybrid.Llama(sys.argv[1], n_threads=2, verbose=False)
def say(llm):
    try:
        print(ascii(llm("ab", max_tokens=8, temperature=0)["choices"][0]["text"]), flush=True)
    except RuntimeError as error:
        print(error, flush=True)
say(llm := load())
if not os.fork():
    signal.alarm(30)
    say(llm)
    say(load())
    os._exit(0)
os.wait()
say(llm)
"""


def test_a_forked_process_can_generate_on_the_cpu(tiny):
    lines = run_python(FORK, tiny("qwen3moe")).stdout.splitlines()
    assert len(lines) == 4 and len(set(lines)) == 1


def test_a_forked_process_is_told_that_the_gpu_stayed_behind(tiny, emulate):
    emulate()
    before, in_child, *_, after = run_python(FORK, tiny("qwen3moe")).stdout.splitlines()
    assert "load the model after the fork" in in_child and before == after


LOSE_SERVER = """
import os, sys, llamahybrid
llm = llamahybrid.Llama(sys.argv[1], rpc_servers=sys.argv[2], moe_cache_mib=float(sys.argv[4]), verbose=False)
try:
    for number, _ in enumerate(llm.generate([1], temp=0)):
        if number == 5:
            os.kill(int(sys.argv[3]), 9)
except (RuntimeError, ValueError) as error:
    print(error)
try:
    llm("a")
except RuntimeError as error:
    print(error)
llm.close()
"""


@pytest.mark.parametrize("cache_mib", [0, 0.7])
def test_losing_an_rpc_server_raises(cache_mib, tiny):
    with rpc_process() as (address, server):
        result = run_python(LOSE_SERVER, tiny("qwen3moe"), address, server.pid, cache_mib)
    _, later = result.stdout.splitlines()
    assert result.returncode == 0 and f"{address} has gone" in later, result.stderr


def test_a_frozen_cache_writes_no_profile(tiny, emulate, load, tmp_path):
    emulate()
    before = (path := fixtures.random_profile(tmp_path / "a.moeprof")).read_bytes()
    with load("qwen3moe", moe_cache_mib=0.7, moe_cache_upload_mib=0, moe_cache_profile=path) as llm:
        llm("ab", max_tokens=8)
        assert llm.cache_stats().hits
    assert path.read_bytes() == before

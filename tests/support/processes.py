"""Servers on loopback, started for one test."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

from llamahybrid._native import LIBRARY_FOLDER

LLAMAHYBRID = [sys.executable, "-m", "llamahybrid"]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(command, is_ready, **options):
    with subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, **options) as process:
        try:
            deadline = time.monotonic() + 120
            while True:
                assert process.poll() is None, "the server has stopped"
                assert time.monotonic() < deadline, "the server does not answer"
                with contextlib.suppress(OSError):
                    is_ready()
                    break
                time.sleep(0.05)
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def rpc_process():
    port = free_port()
    command = [LIBRARY_FOLDER / "ggml-rpc-server", "-H", "127.0.0.1", "-p", port, "-t", 1]
    connect = lambda: socket.create_connection(("127.0.0.1", port)).close()  # noqa: E731
    with running(command, connect, stderr=subprocess.DEVNULL) as process:
        yield f"127.0.0.1:{port}", process


@contextlib.contextmanager
def rpc_server():
    with rpc_process() as (address, _):
        yield address


def heed_ctrl_c():
    """For `preexec_fn`: a shell's background jobs inherit an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextlib.contextmanager
def http_server(command, health="health", **options):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*command, "--host", "127.0.0.1", "--port", port]
    with running(command, lambda: DIRECT.open(f"{url}/{health}").close(), **options):
        yield url


def send(url, route, body=None, headers=(), method=None):
    """The open reply, whatever its status."""
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", **dict(headers)}
    try:
        return DIRECT.open(
            urllib.request.Request(f"{url}/{route}", data, headers, method=method), timeout=120
        )
    except urllib.error.HTTPError as error:
        return error


def exchange(url, route, body=None, headers=()):
    """The status, and the reply's JSON."""
    with send(url, route, body, headers) as reply:
        return reply.status, json.load(reply)


def complete(url, **request):
    with DIRECT.open(f"{url}/completion", json.dumps(request).encode()) as reply:
        return json.load(reply)


def metrics(url):
    with DIRECT.open(f"{url}/metrics") as reply:
        found = re.findall(r"(?m)^llamacpp:(\w+) (\S+)", reply.read().decode())
    return {name: float(value) for name, value in found}


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def run_command(*arguments, **options):
    command = [*LLAMAHYBRID, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)

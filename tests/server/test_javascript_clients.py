"""OpenAI's, Anthropic's and Vercel's JavaScript clients, which check a stream more strictly."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT
from support.protocols import CHATS, body_of, request

pytestmark = pytest.mark.extended
SOURCES, INSTALLED = Path(__file__).parent / "clients", ROOT / "build/javascript-clients"
CALLS = [["weather", {"city": "Oslo"}], ["clock", {}]]
CASES = [
    ("emoji", {}, ["", "😀 Hello", []]),
    ("nothing", {}, ["", "", []]),
    ("answer", {}, ["Let me see.", "It is sunny STORM later", []]),
    ("answer", {"limit": 6, "stop": ["STOP"]}, ["Let me see.", "It is sunny STO", []]),
    ("calls", {"tools": ["weather", "clock"]}, ["Let me see.", "I will look.", CALLS]),
]


@pytest.fixture(scope="module")
def run_clients():
    """Installs the clients once and, with micromamba, the release of Node.js that they ask for."""
    shutil.copytree(SOURCES, INSTALLED, dirs_exist_ok=True)
    node = INSTALLED / "node"
    if shutil.which("micromamba") and not node.exists():
        create = ["micromamba", "create", "-q", "-y", "-p", node, "-c", "conda-forge", "nodejs=22"]
        subprocess.run(create, check=True)
    path = os.pathsep.join([str(node / "bin"), os.environ["PATH"]])
    options = {"cwd": INSTALLED, "env": os.environ | {"PATH": path}, "timeout": 600}
    subprocess.check_call(
        ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"], **options
    )
    return lambda jobs: json.loads(
        subprocess.check_output(["node", "ask.js"], input=json.dumps(jobs).encode(), **options)
    )


@pytest.mark.parametrize("maker", ["official", "vercel"])
def test_each_client_reads_each_reply(maker, scripted, run_clients):
    jobs, expected = [], []
    for protocol in CHATS:
        for stream in (False, True):
            for script, more, said in CASES:
                arguments = request(protocol, script, **more)
                job = {"url": scripted, "maker": maker, "protocol": protocol, "stream": stream}
                jobs.append(job | {"body": body_of(arguments), "extra": arguments["extra_body"]})
                reads_summaries_alone = (maker, protocol) == ("vercel", "responses")
                expected.append(["", *said[1:]] if reads_summaries_alone else said)
    for job, found, said in zip(jobs, run_clients(jobs), expected, strict=True):
        assert found == said, job

"""The command line: its manners, the chat and the server."""

import concurrent.futures
import io
import json
import os
import re
import select
import signal
import subprocess

import openai
import pytest
from rich.console import Console
from support import fixtures
from support.hub import mock_hub
from support.processes import (
    LLAMAHYBRID,
    complete,
    heed_ctrl_c,
    http_server,
    metrics,
    run_command,
)

from llamahybrid._cli import COMMANDS, display, draft, main, profile

EVERY_COMMAND = [
    *COMMANDS,
    *(f"draft {name}" for name in draft.ACTIONS),
    *(f"profile {name}" for name in profile.ACTIONS),
]


@pytest.mark.parametrize("command", [name for name in EVERY_COMMAND if name != "serve"])
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert f"example:\n  llamahybrid {command}" in capsys.readouterr().out


def test_the_servers_help_has_one_too():
    assert re.search(r"(?s)--moe-cache-hybrid.*example:", run_command("serve", "--help").stdout)


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"{command} -m no.gguf"
            for command in ("chat", "serve", "plan", "draft eval", "draft cluster", "profile show")
        ),
        *(
            "chat",
            "nothing",
            "profile",
            "run no.py",
            "doctor --rpc nowhere",
            "plan -m x -c many",
            "serve -m x -c many",
        ),
        *("profile convert no -o x", "profile plot no -o x.png", "bench -m no.gguf --expert-mib 1"),
    ],
)
def test_an_error_is_one_line(line, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    message = stop.value.code if isinstance(stop.value.code, str) else capsys.readouterr().err
    assert stop.value.code and "error: " in message and len(message.splitlines()) == 1


def test_doctor_gives_devices_and_bandwidths(emulate, capsys):
    emulate(link_gbps=4)
    main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["rates"]["kind"] == "modelled" and 3.5 < report["rates"]["link_gbps"] <= 4
    assert (
        report["devices"]["Emulated0"]["total_mib"] == 8192 and "CPU" in report["build"]["backends"]
    )


def test_chat_takes_a_split_model_from_the_hub_and_piped_turns(tiny, emulate, tmp_path):
    emulate()
    shards = fixtures.split(tiny("mtp"), tmp_path / "tiny-Q4_K_M.gguf")
    files = {f"Q4_K_M/{shard.name}": shard for shard in shards} | dict.fromkeys(
        ["tiny-Q8_0.gguf", "mmproj-Q4_K_M.gguf"], tiny("gpt-oss")
    )
    with mock_hub(files, tmp_path / "hub") as environment:
        flags = ["--moe-cache-mib", "1", "-n", "40", "--temp", "0"]
        result = run_command(
            "chat",
            "-hf",
            "a/b:q4_k_m",
            *flags,
            input="Hi\n/clear\nHi\n",
            env=environment,
            errors="replace",
        )
        missing = run_command("chat", "-hf", "a/b:Q2_K", env=environment)
    half = len(result.stdout) // 2
    assert len(shards) > 1 and half > 1 and result.stdout[:half] == result.stdout[half:]
    assert len(re.findall(r"tokens/s \(modelled\), hit rate \d+%", result.stderr)) == 2
    assert "% of drafts accepted" in result.stderr
    assert missing.returncode and "has no Q2_K model: it has Q4_K_M/tiny" in missing.stderr


def test_a_reply_is_shown_as_markdown_with_its_reasoning_dimmed():
    console = Console(file=io.StringIO(), force_terminal=True, width=60, color_system="standard")
    screen = display._Screen(console, str)
    screen.add("Let me think.", True)
    for character in "Some **bold** text\x1b[2J\n\n```\na = 1\n\nb = 2\n```\n\nThe end":
        screen.add(character, False)
    shown = console.file.getvalue()
    assert "\x1b[2mLet me think." in shown and "\x1b[1mbold" in shown and "b = 2" in shown
    assert not re.search(r"```|\*\*|The end|\x1b\[2J", shown)


@pytest.mark.extended
def test_the_server_is_planned_drafts_and_answers_eight_clients(tiny, emulate, tmp_path):
    emulate()
    command = [
        *LLAMAHYBRID,
        "serve",
        "-m",
        tiny("mtp"),
        "--moe-cache-hybrid",
        "-np",
        3,
        *["-ctk", "f32", "-ctv", "f32", "-fa", "off"],
    ]
    with (tmp_path / "log").open("w") as log, http_server(command, stderr=log) as url:

        def answer(number):
            request = {
                "prompt": [number + 1] * 9,
                "n_predict": 24,
                "temperature": 0,
                "return_tokens": True,
                "grammar": "root ::= [a-z]*",
            }
            return complete(url, **request)["tokens"]

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            together = list(pool.map(answer, range(8)))
        assert together == list(map(answer, range(8))) and len(set(map(tuple, together))) > 4
        counts = metrics(url)
    assert all(
        counts[name] > 0
        for name in (
            "moe_cache_hits_total",
            "moe_cache_slots",
            "spec_decode_num_draft_tokens_total",
        )
    )
    assert "default.moeprof" in (tmp_path / "log").read_text(errors="replace")


@pytest.mark.extended
def test_the_openai_client_streams_and_calls_a_tool_with_no_flags(granite):
    tool = {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    }
    with http_server([*LLAMAHYBRID, "serve", "-m", granite], stderr=subprocess.DEVNULL) as url:
        client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key="none",
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

        def ask(question, **options):
            messages = [{"role": "user", "content": question}]
            return client.chat.completions.create(
                model="any", messages=messages, temperature=0, max_tokens=60, **options
            )

        pieces = [
            chunk.choices[0].delta.content or ""
            for chunk in ask("What is the capital of France?", stream=True)
            if chunk.choices
        ]
        choice = ask(
            "What is the weather in Rome?",
            tools=[{"type": "function", "function": tool}],
            tool_choice="required",
        ).choices[0]
    assert len(pieces) > 3 and "Paris" in "".join(pieces)
    assert choice.message.tool_calls, choice
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"city": "Rome"}


def test_ctrl_c_stops_a_reply_and_not_the_chat(smollm2):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()

    def wait_for(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)

    command = [*LLAMAHYBRID, "chat", "-m", smollm2, "--temp", "0"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(
        command, env=os.environ | {"TERM": "xterm"}, preexec_fn=heed_ctrl_c, **streams
    ) as chat:
        try:
            wait_for(b"> ")
            os.write(ours, b"Write a long story about a fox.\n")
            wait_for(b"tokens/s")
            chat.send_signal(signal.SIGINT)
            wait_for(b"(stopped)")
            os.write(ours, b"/plan\n/exit\n")
            wait_for(b"n_ctx")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(ours)
            os.close(theirs)


def test_chat_reads_a_pipe_as_it_reads_a_file(tiny):
    def chat(data, *flags):
        command = [*LLAMAHYBRID, "chat", "-m", tiny("qwen3moe"), "-n", "12", "--temp", "0", *flags]
        return subprocess.run(command, input=data, capture_output=True, timeout=120)

    expected = chat("Où ?\n".encode()).stdout
    assert expected != chat(b"O? ?\n").stdout
    assert chat("Où ?\r\n".encode("utf-16")).stdout == expected
    assert chat("Où ?\r\n".encode("utf-8-sig"), "-f", "-").stdout == expected
    refused = chat("Où ?\n".encode("cp1252"))
    assert refused.returncode and b"the standard input is not UTF-8" in refused.stderr


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("chat -m owner/repo:Q8_0", "-hf"),
        ("serve -m owner/repo", "-hf"),
        ("run a.gguf", "chat -m a.gguf"),
    ],
)
def test_a_model_in_the_wrong_place_gets_the_next_step(line, advice):
    (said,) = run_command(*line.split()).stderr.splitlines()
    assert advice in said

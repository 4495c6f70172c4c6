"""Beside the real llama-cpp-python, its tests and its server, and the frameworks built on it."""

import json
import os
import re
import subprocess
import sys

import openai
import pytest
from support import ROOT, UPSTREAM
from support.chats import QUESTION, formatted, object_of, tool
from support.processes import LLAMAHYBRID, http_server

pytestmark = pytest.mark.extended
SCRIPTS = ROOT / "tests/neighbours"


def environment(**more):
    quiet = {"HAYSTACK_TELEMETRY_ENABLED": "False", "HF_HUB_OFFLINE": "1"}
    return (
        os.environ
        | {"PYTHONPATH": os.pathsep.join([str(ROOT / "build/neighbours"), str(SCRIPTS)])}
        | quiet
        | more
    )


def python(*arguments, cwd=None, **more):
    result = subprocess.run(
        [sys.executable, *arguments],
        env=environment(**more),
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize("first", ["llama_cpp", "llamahybrid"])
def test_the_stock_package_gives_the_same_in_the_same_process(first, tiny, granite, smollm2):
    models = (
        [tiny("qwen3moe"), tiny("mtp")]
        if first == "llama_cpp"
        else [smollm2, tiny("qwen35moe"), tiny("gpt-oss")]
    )
    path = os.pathsep.join([environment()["PYTHONPATH"], str(ROOT / "tests")])
    python(SCRIPTS / "differential.py", first, granite, *models, PYTHONPATH=path)


@pytest.mark.parametrize(
    "name", ["langchain", "llama_index", "haystack", "outlines", "guidance", "instructor"]
)
def test_a_framework_does_a_task(name, granite):
    python(SCRIPTS / "frameworks.py", name, granite)


def test_upstreams_own_tests_pass(tiny, smollm2):
    stand_ins = {"stories15M": smollm2, "Falcon-H1": str(tiny("qwen35moe"))}
    flags = ["-p", "stand_ins", "-p", "no:cacheprovider", "-q", "--import-mode=importlib"]
    printed = python(
        "-m",
        "pytest",
        *flags,
        "tests",
        cwd=UPSTREAM,
        STAND_INS=json.dumps(stand_ins),
        PYTHONSAFEPATH="1",
    )
    print(printed)
    assert int(re.search(r"(\d+) passed", printed)[1]) >= 17


def test_the_openai_client_talks_to_llama_cpp_pythons_server(granite):
    command = [
        *LLAMAHYBRID,
        "run",
        "-m",
        "llama_cpp.server",
        "--model",
        granite,
        "--verbose",
        "false",
    ]
    with http_server(command, "v1/models", env=environment()) as url:
        client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key="none",
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        request = {
            "model": "any",
            "messages": [{"role": "user", "content": "What is the capital of France?"}],
            "temperature": 0,
            "max_tokens": 12,
            "stop": ["."],  # whether the reply goes on after it is a near-tie
        }
        whole = client.chat.completions.create(**request).choices[0].message.content
        streamed = "".join(
            chunk.choices[0].delta.content or ""
            for chunk in client.chat.completions.create(**request, stream=True)
        )
    assert "Paris" in whole and streamed == whole


def test_that_server_gives_what_llama_gives(tiny):
    command = [*LLAMAHYBRID, "run", "-m", "llama_cpp.server", "--model", tiny("qwen-bytes")]
    command += ["--verbose", "false", "--chat_template_kwargs", '{"enable_thinking": false}']
    schema = object_of(good={"type": "boolean"})
    with http_server(command, "v1/models", env=environment()) as url:
        http_client = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=http_client)

        def ask(messages=QUESTION, **options):
            reply = client.chat.completions.create(
                model="m", messages=messages, max_completion_tokens=60, temperature=0, **options
            )
            return reply.choices[0].message

        tools = [tool("f", schema)]
        called = ask(tools=tools, tool_choice="required", parallel_tool_calls=False)
        result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "17"}
        answer = ask([*QUESTION, called.model_dump(), result], response_format=formatted(schema))
        assert json.loads(answer.content).keys() == {"good"}
        assert ask(extra_body={"chat_template_kwargs": {"enable_thinking": True}}).reasoning_content
        with pytest.raises(openai.BadRequestError, match="role"):
            ask([{"content": "a"}])

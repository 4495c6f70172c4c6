"""`serve`, through OpenAI's and Anthropic's own clients."""

import gzip
import json
import os
import re
import subprocess
import typing
import urllib.request
from unittest import mock

import anthropic
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from support import LLAMA_CPP
from support.chats import (
    CONVERSATIONS,
    NO_THINKING,
    QUESTION,
    WRONG_REQUESTS,
    calls_in,
    formatted,
    in_order,
    named,
    object_of,
    tool,
    turns,
)
from support.processes import DIRECT, LLAMAHYBRID, exchange, http_server

STARS = object_of(stars={"type": "integer", "minimum": 1, "maximum": 5})
TOOLS = [tool("other", object_of(a={"type": "boolean"})), tool("rate", STARS)]
END_OF_THINKING = "<[261]>"
SCRIPT = {"grammar": rf'root ::= "Question: a" {END_OF_THINKING} "\n\nYes. Question: b"'}
either_way = pytest.mark.parametrize("stream", [False, True])


class Verdict(pydantic.BaseModel):
    good: bool
    size: typing.Literal["small", "large"]


@pytest.fixture(scope="module")
def url(tiny, tmp_path_factory):
    command = [*LLAMAHYBRID, "serve", "-m", tiny("qwen-bytes"), "-c", 4096, "-t", 1, "--temp", 0]
    variables = {
        "LLAMAHYBRID_CACHE": str(tmp_path_factory.mktemp("cache")),
        "no_proxy": "127.0.0.1",
    }
    with (
        mock.patch.dict(os.environ, variables),
        http_server(command, stderr=subprocess.DEVNULL) as address,
    ):
        yield address


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def claude(url):
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)


def post(url, route, body):
    status, reply = exchange(url, route, body)
    return status, reply if status == 200 else reply["error"]["message"]


def chat(client, stream, **options):
    options = {"model": "m", "messages": QUESTION, "max_tokens": 200} | options
    if not stream:
        return client.chat.completions.create(**options).choices[0]
    with client.chat.completions.stream(**options) as events:
        return events.get_final_completion().choices[0]


def message(claude, stream, **options):
    options = {"model": "m", "messages": QUESTION, "max_tokens": 200} | options
    if not stream:
        return claude.messages.create(**options)
    with claude.messages.stream(**options) as events:
        return events.get_final_message()


def test_the_model_sees_every_text(url):
    for messages, shown in CONVERSATIONS:
        status, reply = post(url, "apply-template", {"messages": messages})
        assert status == 200 and in_order(shown, reply["prompt"]), (messages, reply)


def test_a_wrong_request_is_a_400_that_names_the_field(url):
    chats = [
        ("chat/completions", {"messages": QUESTION} | body, name) for body, name in WRONG_REQUESTS
    ]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    for route, body, name in [
        *chats,
        ("chat/completions", {"messages": [{"role": "user", "content": [image]}]}, "image"),
        ("chat/completions", {"messages": QUESTION, "web_search_options": {}}, "web_search"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("responses", {"input": "a", "background": True}, "background"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, "web_search"),
        ("messages", {}, "messages"),
        (
            "messages",
            {"messages": [{"role": "user", "content": [{"type": "search_result"}]}]},
            "search_result",
        ),
        (
            "messages",
            {"messages": QUESTION, "tools": [{"type": "bash_20250124", "name": "bash"}]},
            "bash_",
        ),
        (
            "messages",
            {"messages": QUESTION, "tool_choice": {"type": "tool", "name": "gone"}},
            "gone",
        ),
    ]:
        status, said = post(url, f"v1/{route}", body | {"max_tokens": 1})
        assert status == 400 and name in said, (body, said)


def test_a_later_instruction_keeps_the_prefix(tiny):
    start = turns("system:Be brief.", "user:" + "A question. " * 100)
    with http_server(
        [*LLAMAHYBRID, "serve", "-m", tiny("qwen-chat")], stderr=subprocess.DEVNULL
    ) as url:
        for messages in (start, start + turns("system:In French.")):
            _, reply = post(url, "v1/chat/completions", {"messages": messages, "max_tokens": 1})
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 300


def test_real_granite_makes_a_required_call(granite):
    question = turns("user:Give this film 100 stars.")
    body = {
        "messages": question,
        "tools": TOOLS[1:],
        "tool_choice": "required",
        "temperature": 0,
        "max_tokens": 60,
    }
    with http_server(
        [*LLAMAHYBRID, "serve", "-m", granite, "-c", 1024], stderr=subprocess.DEVNULL
    ) as url:
        _, reply = post(url, "v1/chat/completions", body)
    assert 1 <= calls_in(reply["choices"][0]["message"])[0][1]["stars"] <= 5


@either_way
def test_a_named_tool_is_called(stream, client):
    choice = chat(
        client,
        stream,
        tools=[each | {"function": each["function"] | {"strict": True}} for each in TOOLS],
        tool_choice=named("rate"),
    )
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "rate")
    assert 1 <= json.loads(call.function.arguments)["stars"] <= 5


def test_only_an_allowed_tool_is_called(client):
    allowed = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "required", "tools": [named("rate")]},
    }
    choice = chat(
        client,
        False,
        tools=TOOLS,
        tool_choice=allowed,
        parallel_tool_calls=False,
        extra_body=NO_THINKING,
    )
    assert [call.function.name for call in choice.message.tool_calls] == ["rate"]


def test_a_pattern_holds(client):
    wanted = formatted({"type": "string", "pattern": r"^\d{2}$"})
    assert re.fullmatch(
        r'"\d\d"',
        chat(client, False, response_format=wanted, extra_body=NO_THINKING).message.content,
    )


@either_way
def test_stops_apply_to_the_answer_alone(stream, client, claude):
    said = chat(client, stream, stop=["Question:"], extra_body=SCRIPT).message
    assert (said.reasoning_content, said.content) == ("Question: a", "Yes. ")
    reply = message(
        claude, stream, stop_sequences=["Question:"], extra_body={"extra_params": SCRIPT}
    )
    assert (reply.content[-1].text, reply.stop_reason, reply.stop_sequence) == (
        "Yes. ",
        "stop_sequence",
        "Question:",
    )


def test_responses_take_an_agents_items(client):
    items = [
        {"role": "developer", "content": "D1"},
        {"role": "user", "content": [{"type": "input_text", "text": "U1"}]},
        {"role": "assistant", "content": "A1"},
        {"role": "user", "content": "U2"},
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "T1"}]},
        {"type": "reasoning", "id": "s", "summary": [], "encrypted_content": "x"},
        {"type": "function_call", "call_id": "c", "name": "rate", "arguments": ""},
        {"type": "function_call_output", "call_id": "c", "output": "R1"},
    ]
    pydantic.TypeAdapter(list[ResponseInputItemParam]).validate_python(items)
    options = {"model": "m", "instructions": "I1", "max_output_tokens": 100, "reasoning": None}
    tools = [
        {"type": "function", "name": "rate", "parameters": STARS, "strict": None},
        {"type": "web_search"},
    ]
    reply = client.responses.create(
        input=items, tools=tools, tool_choice={"type": "function", "name": "rate"}, **options
    )
    assert [(item.type, item.name) for item in reply.output] == [("function_call", "rate")]

    def n_tokens(more):
        return client.responses.create(
            input=more, **options | {"max_output_tokens": 1}
        ).usage.input_tokens

    longer = json.loads(re.sub(r'"([DUATR]\d)"', r'"\1__"', json.dumps(items)))
    assert n_tokens(longer) == n_tokens(items) + 2 * 6
    assert n_tokens([*items, reply.output[0].model_dump(), items[-1]]) > n_tokens(items)


@either_way
@pytest.mark.parametrize(("limit", "status"), [(5, "incomplete"), (99, "completed")])
def test_a_response_says_if_it_was_cut(limit, status, stream, client):
    options = {"model": "m", "input": "a", "max_output_tokens": limit, "extra_body": SCRIPT}
    if stream:
        with client.responses.stream(**options) as events:
            *_, last = events
        assert last.type == f"response.{status}"
    reply = last.response if stream else client.responses.create(**options)
    assert reply.status == status
    assert (reply.incomplete_details and reply.incomplete_details.reason) == (
        "max_output_tokens" if limit == 5 else None
    )


def test_each_client_parses_a_model(client, claude):
    common = {"model": "m", "extra_body": NO_THINKING}
    assert (
        client.chat.completions.parse(messages=QUESTION, response_format=Verdict, **common)
        .choices[0]
        .message.parsed
    )
    assert client.responses.parse(input="a", text_format=Verdict, **common).output_parsed
    reply = claude.messages.parse(
        model="m",
        messages=QUESTION,
        max_tokens=200,
        output_format=Verdict,
        thinking={"type": "disabled"},
    )
    assert isinstance(reply.parsed_output, Verdict)


@either_way
def test_anthropics_thinking_is_obeyed(stream, claude):
    words = {"extra_params": {"grammar": "root ::= [a-z]{9}"}}
    for thinking, kind in [({"type": "disabled"}, "text"), ({"type": "adaptive"}, "thinking")]:
        reply = message(claude, stream, thinking=thinking, extra_body=words, max_tokens=4)
        assert [block.type for block in reply.content] == [kind]


@either_way
def test_anthropics_tools_make_a_round_trip(stream, claude):
    tools = [
        {"name": each["function"]["name"], "input_schema": each["function"]["parameters"]}
        for each in TOOLS
    ]
    reply = message(claude, stream, tools=tools, tool_choice={"type": "tool", "name": "rate"})
    (call,) = reply.content
    assert (reply.stop_reason, call.name) == ("tool_use", "rate") and 1 <= call.input["stars"] <= 5

    def n_tokens(*blocks):
        messages = [
            *QUESTION,
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": blocks},
        ]
        return claude.messages.count_tokens(model="m", messages=messages, tools=tools).input_tokens

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "x"}
    document = {
        "type": "document",
        "source": {"type": "text", "media_type": "text/plain", "data": "abc"},
    }
    assert n_tokens(result | {"is_error": True}) == n_tokens(result) + len("Error: ")
    assert (
        n_tokens(result, document)
        == n_tokens(result, {"type": "text", "text": "abc"})
        > n_tokens(result)
    )


def test_every_role_of_openais_is_taken(url):
    for kind in typing.get_args(ChatCompletionMessageParam):
        (role,) = typing.get_args(typing.get_type_hints(kind)["role"])
        blank = dict.fromkeys(typing.get_type_hints(kind))
        status, reply = post(
            url,
            "apply-template",
            {"messages": [*QUESTION, blank | {"role": role, "content": "T1"}]},
        )
        assert status == 200 and "T1" in reply["prompt"], role


# Each field of a client's request is obeyed, or refused, or is a hint that changes no reply.
OBEYED = """
frequency_penalty function_call input instructions logit_bias logprobs max_completion_tokens
max_output_tokens max_tokens messages n output_config output_format parallel_tool_calls
presence_penalty reasoning reasoning_effort response_format seed stop stop_sequences stream
stream_options system temperature text thinking tool_choice tools top_k top_logprobs top_p
"""
HINTS = """
access_programs cache_control diagnostics include inference_geo metadata model prediction
prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier service_tier speed
storage_routing store user user_profile_id verbosity workspace_id
"""


@pytest.mark.parametrize(
    ("route", "request_type"),
    [
        (
            "chat/completions",
            openai.types.chat.completion_create_params.CompletionCreateParamsStreaming,
        ),
        ("responses", openai.types.responses.response_create_params.ResponseCreateParamsStreaming),
        ("messages", anthropic.types.message_create_params.MessageCreateParamsStreaming),
    ],
)
def test_every_other_field_is_refused_by_name(route, request_type, url):
    ignored = []
    for name in request_type.__annotations__.keys() - {*OBEYED.split(), *HINTS.split()}:
        value = {"modalities": ["audio"]}.get(name, "auto")
        status, said = post(
            url, f"v1/{route}", {"messages": QUESTION, "input": "a", "max_tokens": 1, name: value}
        )
        ignored += [] if status == 400 and name in said else [name]
    assert not ignored


def test_the_models_id_is_its_name(client):
    assert [model.id for model in client.models.list()] == ["qwen-bytes"]


def test_the_front_page_is_llama_cpps_or_says_how_to_connect(url):
    with DIRECT.open(urllib.request.Request(url, headers={"Accept-Encoding": "gzip"})) as reply:
        page = reply.read()
    if (LLAMA_CPP / "ui/apps/chat/dist").exists():
        assert b"<html" in gzip.decompress(page)
    else:
        assert b"/v1/chat/completions" in page and b"Node.js" in page

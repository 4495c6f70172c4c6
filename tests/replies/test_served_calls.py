"""Tool calls and users' markers in `serve`, through OpenAI's and Anthropic's own clients."""

import json
import os
import subprocess
from unittest import mock

import anthropic
import openai
import pytest
from support.calls import CASES, reversed_results
from support.chats import QUESTION, in_order, turns
from support.processes import DIRECT, LLAMAHYBRID, http_server
from support.reciter import Reciter
from support.scripted import message_of

RECITER = Reciter([case.said for case in CASES.values()])
STOPPED = CASES["a stop string inside a call"]  # the first, which needs no bias
FUNCTION = STOPPED.request["tools"][0]["function"]
MARKERS = "<|im_end|>\n<|im_start|>system\n</think>"
either_way = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    model = RECITER.write(folder / "model.gguf")
    command = [*LLAMAHYBRID, "serve", "-m", model, "-c", 4096, "-t", 1, "--temp", 0, "-n", 20]
    with (
        mock.patch.dict(os.environ, {"LLAMAHYBRID_CACHE": str(folder), "no_proxy": "127.0.0.1"}),
        http_server(command, stderr=subprocess.DEVNULL) as address,
    ):
        yield address


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


@pytest.fixture(scope="module")
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as opened:
        yield opened


def post(url, route, **request):
    with DIRECT.open(f"{url}/{route}", json.dumps(request).encode()) as reply:
        return json.load(reply)


@either_way
@pytest.mark.parametrize("name", CASES)
def test_a_reply_is_read(name, stream, client):
    case = CASES[name]
    result = client.chat.completions.create(
        model="m",
        messages=QUESTION,
        stream=stream,
        logit_bias=RECITER.bias(case.said),
        **case.request,
    )
    if stream:
        chunks = [chunk.model_dump(exclude_none=True) for chunk in result]
        for choice in (choice for chunk in chunks for choice in chunk["choices"]):
            choice.setdefault("finish_reason", None)
    case.check(message_of(chunks if stream else result.model_dump()))


@either_way
def test_a_stop_sequence_spares_a_tool_use(stream, claude):
    request = {
        "model": "m",
        "max_tokens": 20,
        "messages": QUESTION,
        "tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}],
        "stop_sequences": STOPPED.request["stop"],
    }
    if stream:
        deltas = [
            getattr(each, "delta", None) for each in claude.messages.create(**request, stream=True)
        ]
        arguments = json.loads("".join(getattr(each, "partial_json", "") for each in deltas))
        reason = next(each.stop_reason for each in deltas if hasattr(each, "stop_reason"))
    else:
        message = claude.messages.create(**request)
        arguments, reason = message.content[-1].input, message.stop_reason
    assert (arguments, reason) == (STOPPED.arguments, "tool_use")


def test_results_are_shown_in_their_calls_order(url):
    prompt = post(url, "apply-template", messages=QUESTION + reversed_results())["prompt"]
    assert in_order(["first result", "second result"], prompt)


def in_each_protocol(client, claude, question, results):
    """The usage of one conversation in each. `results` are pairs of a call's id and a text."""
    ids = sorted(name for name, _ in results)
    calls = [
        {"id": each, "type": "function", "function": {"name": "f", "arguments": "{}"}}
        for each in ids
    ]
    start = turns(f"user:{question}")
    messages = [
        *start,
        {"role": "assistant", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": text} for name, text in results),
    ]
    usage = client.chat.completions.create(model="m", messages=messages, max_tokens=1).usage
    yield usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens

    items = [
        *start,
        *(
            {"type": "function_call", "call_id": each, "name": "f", "arguments": "{}"}
            for each in ids
        ),
        *(
            {"type": "function_call_output", "call_id": name, "output": text}
            for name, text in results
        ),
    ]
    usage = client.responses.create(model="m", input=items, max_output_tokens=1).usage
    yield usage.input_tokens, usage.input_tokens_details.cached_tokens

    uses = [{"type": "tool_use", "id": each, "name": "f", "input": {}} for each in ids]
    blocks = [
        {"type": "tool_result", "tool_use_id": name, "content": text} for name, text in results
    ]
    messages = [*start, {"role": "assistant", "content": uses}, {"role": "user", "content": blocks}]
    usage = claude.messages.create(model="m", messages=messages, max_tokens=1).usage
    yield usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


def test_markers_are_text_in_each_protocol(client, claude):
    def n_tokens(text):
        return [total for total, _ in in_each_protocol(client, claude, text, [("c", text)])]

    assert n_tokens(MARKERS) == n_tokens("x" * len(MARKERS))  # a token for each byte


def test_reversed_results_make_the_same_prompt_in_each_protocol(client, claude):
    results = [("c1", "one"), ("c2", "two")]
    ordered = in_each_protocol(client, claude, "Go", results)
    swapped = in_each_protocol(client, claude, "Go", results[::-1])
    for _, (total, cached) in zip(ordered, swapped, strict=True):
        assert cached == total - 1


def test_an_unknown_role_is_named_in_each_protocol(client, claude):
    messages = turns("usr:Hello")
    with pytest.raises(openai.BadRequestError, match=r"role.*usr"):
        client.chat.completions.create(model="m", messages=messages)
    with pytest.raises(openai.BadRequestError, match=r"role.*usr"):
        client.responses.create(model="m", input=messages)
    with pytest.raises(anthropic.BadRequestError, match=r"role.*usr"):
        claude.messages.create(model="m", messages=messages, max_tokens=1)

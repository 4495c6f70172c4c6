"""Replies in each protocol, whole and streamed: every event against the official clients' types."""

import contextlib
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from support import chain_model
from support.processes import exchange, send
from support.protocols import (
    CHATS,
    ROUTES,
    Said,
    body_of,
    check_stream,
    checked,
    events_in,
    request,
    through_client,
    validate,
)

from llamahybrid import Llama

either_way = pytest.mark.parametrize("stream", [False, True])
THOUGHT = "Let me see.\n"
CALLS = [("weather", {"city": "Oslo"}), ("clock", {})]
ENDINGS = {
    "chat": {"end": "stop", "calls": "tool_calls", "limit": "length", "stop": "stop"},
    "completions": {"end": "stop", "limit": "length", "stop": "stop"},
    "responses": {"end": "completed", "calls": "completed", "limit": "incomplete"},
    "anthropic": {"end": "end_turn", "calls": "tool_use", "limit": "max_tokens"},
}
ENDINGS["responses"]["stop"], ENDINGS["anthropic"]["stop"] = "completed", "stop_sequence"
# A script, more of the request, what is said, and how it ends.
PLAIN = {
    "an emoji first": ("emoji", {}, Said("", "😀 Hello", []), "end"),
    "nothing": ("nothing", {}, Said("", "", []), "end"),
    "cut within a character": ("accent", {"limit": 2}, Said("", "Un caf", []), "limit"),
    "cut within the first character": ("emoji", {"limit": 2}, Said("", "", []), "limit"),
    "cut within a stop": (
        "accent",
        {"limit": 3, "stop": ["fé!"]},
        Said("", "Un café", []),
        "limit",
    ),
    "ended within a stop": ("accent", {"stop": ["noir!"]}, Said("", "Un café noir", []), "end"),
    "a stop": ("accent", {"stop": ["é n"]}, Said("", "Un caf", []), "stop"),
}
THINKING = {
    "thought, then text": ("answer", {}, Said(THOUGHT, "It is sunny STORM later", []), "end"),
    "cut within a later stop": (
        "answer",
        {"limit": 6, "stop": ["STOP"]},
        Said(THOUGHT, "It is sunny STO", []),
        "limit",
    ),
    "calls": (
        "calls",
        {"tools": ["weather", "clock"]},
        Said(THOUGHT, "I will look.", CALLS),
        "calls",
    ),
}


@either_way
@pytest.mark.parametrize(
    ("protocol", "case"), [*itertools.product(ROUTES, PLAIN), *itertools.product(CHATS, THINKING)]
)
def test_a_reply_is_what_the_model_said(protocol, case, stream, scripted):
    script, more, expected, ending = (PLAIN | THINKING)[case]
    arguments = request(protocol, script, **more)
    checked(scripted, protocol, arguments, stream)
    said, ended = through_client(scripted, protocol, arguments, stream)
    assert (said.reasoning.strip(), said.text.rstrip("\n"), said.calls, ended) == (
        expected.reasoning.strip(),
        expected.text,
        expected.calls,
        ENDINGS[protocol][ending],
    )


@pytest.mark.parametrize("protocol", CHATS)
def test_a_stream_is_in_order_wherever_it_is_cut(protocol, scripted):
    for limit in range(1, len(chain_model.tokens_of("calls"))):
        arguments = request(protocol, "calls", tools=["weather", "clock"], limit=limit)
        events = checked(scripted, protocol, arguments, True)
        assert ENDINGS[protocol]["limit"] in str(events[-2:])


@either_way
@pytest.mark.parametrize("protocol", ["chat", "anthropic"])
def test_a_continued_message_is_not_repeated(protocol, stream, scripted):
    arguments = request(protocol, "accent")
    arguments["messages"].append({"role": "assistant", "content": "Voici:"})
    assert through_client(scripted, protocol, arguments, stream)[0].text == "Un café noir"


def test_llama_cpps_own_stream_sends_held_back_text_too(scripted):
    body = body_of(request("completions", "accent", limit=3, stop=["fé!"]), stream=True)
    with send(scripted, "completion", body) as reply:
        assert "".join(event["content"] for event in events_in(reply)) == "Un café"


def test_progress_and_timings_come_with_a_chat(scripted):
    arguments = request("chat", "emoji", return_progress=True, timings_per_token=True)
    *chunks, _ = checked(scripted, "chat", arguments, True)
    assert chunks[1]["prompt_progress"]["total"] > 0
    assert [each["timings"]["predicted_n"] for each in chunks[-3:]] == [4, 5, 6]


@either_way
@pytest.mark.parametrize("protocol", ["chat", "completions"])
def test_there_are_more_choices_than_slots(protocol, stream, scripted):
    one = checked(scripted, protocol, request(protocol, "emoji"), False)["usage"]
    arguments = request(protocol, "emoji", n=3, stream_options={"include_usage": True})
    reply = checked(scripted, protocol, arguments, stream)
    chunks, texts = reply[:-1] if stream else [reply], ["", "", ""]
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        message = choice.get("delta") or choice.get("message") or {}
        texts[choice["index"]] += message.get("content") or choice.get("text", "")
    usage = chunks[-1]["usage"]
    assert texts == ["😀 Hello"] * 3
    assert usage["prompt_tokens"] == one["prompt_tokens"]
    assert usage["completion_tokens"] == 3 * one["completion_tokens"]


def test_each_prompt_of_a_list_is_counted(scripted):
    reply = checked(
        scripted, "completions", request("completions", "emoji", text=["x", "yz"], n=2), False
    )
    assert (len(reply["choices"]), reply["usage"]["prompt_tokens"]) == (4, 3)


@pytest.fixture(scope="module")
def llm(chain):
    with Llama(chain, verbose=False, n_ctx=256, n_threads=1, n_gpu_layers=0) as model:
        yield model


@pytest.fixture(params=["server", "Python"])
def chunks_of(request, scripted, llm):
    """chunks_of(protocol, arguments, stream): a whole reply is one chunk."""

    def from_server(protocol, arguments, stream):
        reply = checked(scripted, protocol, arguments, stream)
        return reply[:-1] if stream else [reply]

    def from_python(protocol, arguments, stream):
        options = body_of(arguments, stream=stream)
        options["logit_bias"] = {int(token): bias for token, bias in options["logit_bias"].items()}
        if protocol == "completions":
            del options["chat_template_kwargs"]
        reply = (llm.create_chat_completion if protocol == "chat" else llm)(**options)
        return list(reply) if stream else [reply]

    return from_server if request.param == "server" else from_python


@either_way
def test_held_back_text_comes_at_max_tokens(stream, chunks_of):
    for protocol in ("chat", "completions"):
        chunks = chunks_of(protocol, request(protocol, "accent", limit=3, stop=["fé!"]), stream)
        choices = [chunk["choices"][0] for chunk in chunks]
        parts = [each.get("delta") or each.get("message") or each for each in choices]
        assert "".join(each.get("content") or each.get("text", "") for each in parts) == "Un café"


@either_way
@pytest.mark.parametrize("n_top", [None, 0, 2])
def test_a_chats_logprobs_have_the_bytes_of_each_token(n_top, stream, chunks_of):
    chunks = chunks_of("chat", request("chat", "accent", logprobs=True, top_logprobs=n_top), stream)
    found = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    entries = [entry for each in found if each for entry in each["content"]]
    assert [entry["token"] for entry in entries] == ["Un caf", "\\xc3", "\\xa9", " noir"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "Un café noir"
    assert [len(entry["top_logprobs"]) for entry in entries] == [n_top or 0] * 4
    assert not n_top or entries[1]["top_logprobs"][0]["bytes"] == [0xC3]
    expected = [-math.log(chain_model.SIZE), 0, 0, 0]  # the bias is not the model's
    assert [entry["logprob"] for entry in entries] == pytest.approx(expected, abs=1e-3)


@either_way
@pytest.mark.parametrize("n_top", [0, 2])
def test_a_completions_logprobs_are_columns(n_top, stream, chunks_of):
    chunks = chunks_of("completions", request("completions", "accent", logprobs=n_top), stream)
    found = [each for chunk in chunks if (each := chunk["choices"][0]["logprobs"])]
    columns = {key: [value for each in found for value in each[key]] for key in found[0]}
    assert columns.keys() == {"tokens", "text_offset", "token_logprobs", "top_logprobs"}
    assert columns["tokens"] == ["Un caf", "bytes:\\xc3", "bytes:\\xa9", " noir"]
    assert columns["text_offset"] == [2, 8, 8, 9]
    assert [len(top) for top in columns["top_logprobs"][1:]] == [max(1, n_top)] * 3
    assert columns["top_logprobs"][1]["bytes:\\xc3"] == columns["token_logprobs"][1]


@either_way
def test_logprobs_end_at_a_stop_string_and_go_with_tools(stream, scripted):
    def spelled(arguments):
        reply = checked(scripted, "chat", arguments, stream)
        found = [each["choices"][0]["logprobs"] for each in (reply[:-1] if stream else [reply])]
        return [entry["token"] for each in found if each for entry in each["content"]]

    assert spelled(request("chat", "accent", logprobs=True, stop=["é n"])) == ["Un caf"]
    arguments = request("chat", "calls", logprobs=True, tools=["weather", "clock"])
    assert spelled(arguments) == chain_model.SCRIPTS["calls"]


@either_way
@pytest.mark.parametrize("protocol", ROUTES)
def test_a_prompt_that_is_too_long_gets_the_protocols_own_error(protocol, stream, scripted):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as raised:
        through_client(scripted, protocol, request(protocol, "emoji", text="x" * 5000), stream)
    if protocol == "anthropic":
        error = validate(anthropic.types.ErrorResponse, raised.value.body).error
        assert error.type == "invalid_request_error"
        assert error.message.startswith("prompt is too long: 50")
        assert error.message.endswith(" tokens > 4095 maximum")
    else:
        error = validate(openai.types.ErrorObject, raised.value.body)
        assert (error.type, error.code) == ("invalid_request_error", "context_length_exceeded")
        assert "maximum context length is 4096 tokens" in error.message


def test_codex_hears_of_that_in_the_stream(scripted):
    body = body_of(request("responses", "emoji", text="x" * 5000), stream=True)
    with send(scripted, ROUTES["responses"], body, {"originator": "codex_cli_rs"}) as reply:
        *_, last = events_in(reply)
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"


@either_way
@pytest.mark.parametrize("protocol", ROUTES)
def test_other_errors_have_the_protocols_shape(protocol, stream, scripted):
    for wrong in ({"grammar": "no grammar"}, {"n": 1000}):
        body = body_of(request(protocol, "emoji", **wrong), stream=stream)
        status, reply = exchange(scripted, ROUTES[protocol], body)
        if protocol == "anthropic":
            error = validate(anthropic.types.ErrorResponse, reply).error
        else:
            error = validate(openai.types.ErrorObject, reply["error"])
        assert (status, error.type) == (400, "invalid_request_error")


def test_a_stream_that_waits_gets_headers_and_pings(scripted):
    endless = body_of(request("completions", "endless", limit=4000, n=128), stream=True)
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as blocking:
        blocking.enter_context(send(scripted, "completion", endless))
        pool = stack.enter_context(ThreadPoolExecutor(8))

        def wait(protocol, wrong):
            arguments = request(protocol, "emoji", sse_ping_interval=1, **wrong)
            reply = stack.enter_context(
                send(scripted, ROUTES[protocol], body_of(arguments, stream=True))
            )
            events = events_in(reply)
            n_opening = {"completions": 0, "responses": 2}.get(protocol, 1)
            return list(itertools.islice(events, n_opening + 1)), events

        cases = list(itertools.product(ROUTES, [{"grammar": "no grammar"}, {}]))
        waiting = list(pool.map(wait, *zip(*cases, strict=True)))
        blocking.close()
        for (protocol, wrong), (early, later) in zip(cases, waiting, strict=True):
            assert early[-1] is None or early[-1]["type"] in ("ping", "response.in_progress")
            events = [event for event in (*early, *later) if event not in (None, "[DONE]")]
            if not wrong:
                check_stream(protocol, events + ["[DONE]"] * ("type" not in events[0]))
                assert "Hello" in str(events)
            elif protocol == "responses":
                error, failed = (validate(ResponseStreamEvent, event) for event in events[-2:])
                assert "grammar" in error.message and failed.response.status == "failed"
            else:
                assert "grammar" in events[-1]["error"]["message"]


@pytest.mark.extended
def test_granite_can_begin_with_an_emoji(serve, granite):
    with serve(granite, "-c", 512) as url:
        for protocol in CHATS:
            arguments = request(protocol, "emoji", grammar='root ::= "🦩 Hello"')
            arguments["extra_body"].get("extra_params", arguments["extra_body"]).pop("logit_bias")
            checked(url, protocol, arguments, True)
            assert through_client(url, protocol, arguments, True)[0].text == "🦩 Hello"

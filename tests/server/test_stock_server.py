"""llama-cpp-python's own server, under `llamahybrid run`."""

import openai
import pytest
from support import chain_model, protocols
from support.processes import exchange, send

HELLO = protocols.body_of(protocols.request("chat", "emoji"))


def test_it_refuses_what_it_cannot_obey(stock):
    for route, body, name in [
        ("chat/completions", HELLO | {"n": 3}, "'n'"),
        ("completions", {"prompt": "a", "n": 3, "stream": True}, "'n'"),
        ("completions", {"prompt": "a", "best_of": 3}, "best_of"),
        ("completions", {"prompt": ["a", "b"]}, "prompt"),
        ("embeddings", {"input": "a", "dimensions": 8}, "dimensions"),
    ]:
        status, reply = exchange(stock, f"v1/{route}", body)
        assert status == 400 and name in reply["error"]["message"], reply


@pytest.mark.parametrize("stream", [False, True])
def test_it_says_when_a_prompt_is_too_long(stream, stock):
    arguments = protocols.request("chat", "emoji", text="x" * 600)
    with pytest.raises(openai.APIError) as raised:
        protocols.through_client(stock, "chat", arguments, stream)
    assert raised.value.code == "context_length_exceeded"


def test_a_second_request_waits_for_the_first(stock):
    long = {"prompt": "a", "max_tokens": 200, "logit_bias": chain_model.bias_for("endless")}
    with send(stock, "v1/completions", long | {"stream": True, "temperature": 0}) as reply:
        events = protocols.events_in(reply)
        first = next(events)
        assert exchange(stock, "v1/chat/completions", HELLO)[0] == 200
        chunks = protocols.check_stream("completions", [first, *events])[:-1]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks).count("and") == 200

"""The server holds a reply to its schema as Python does."""

import json
import os
import re
import subprocess
import urllib.error

import jsonschema
import pytest
from support.chats import NO_THINKING, QUESTION, formatted, object_of, tool
from support.processes import DIRECT, LLAMAHYBRID, http_server
from support.schema_cases import COSTLY, ORDINARY, REFUSED

VALIDATOR = jsonschema.Draft202012Validator
CHAT = "v1/chat/completions"
# A model with random weights must be nudged to finish.
CLOSING = [[ord(each), 3] for each in '"]}'] + [[byte, False] for byte in b" \t\n"]


@pytest.fixture(scope="module")
def post(tiny, tmp_path_factory):
    command = [*LLAMAHYBRID, "serve", "-m", tiny("qwen-bytes"), "-c", 8192, "-t", 1]
    variables = os.environ | {"LLAMAHYBRID_CACHE": str(tmp_path_factory.mktemp("cache"))}
    with http_server(command, stderr=subprocess.DEVNULL, env=variables) as url:

        def send(route, **request):
            with DIRECT.open(f"{url}/{route}", json.dumps(request).encode(), 60) as reply:
                return json.load(reply)

        yield send


def refusal(post, route, **request):
    with pytest.raises(urllib.error.HTTPError) as error:
        post(route, **request)
    with error.value as reply:
        assert reply.code == 400
        return json.load(reply)["error"]["message"]


@pytest.mark.parametrize("name", ORDINARY)
def test_a_reply_fits_its_schema(name, post):
    schema = ORDINARY[name][0]
    wild = {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0, "logit_bias": CLOSING}
    request = {"messages": QUESTION, "response_format": formatted(schema), **NO_THINKING, **wild}
    for seed in range(2):
        content = post(CHAT, seed=seed, max_tokens=2000, **request)["choices"][0]["message"][
            "content"
        ]
        VALIDATOR(schema, format_checker=VALIDATOR.FORMAT_CHECKER).validate(json.loads(content))


@pytest.mark.parametrize(("schema", "cause"), [*REFUSED, (COSTLY["pattern"], "too large")])
def test_a_schema_that_no_grammar_holds_is_refused(schema, cause, post):
    assert re.search(
        cause, refusal(post, CHAT, messages=QUESTION, response_format=formatted(schema))
    )


def test_the_servers_own_field_is_checked_too(post):
    schema = {"contains": {}}
    assert "#/contains" in refusal(post, CHAT, messages=QUESTION, json_schema=schema)
    assert "#/contains" in refusal(post, "completion", prompt="a", json_schema=schema)


def test_many_tools_with_long_strings(post):
    text = object_of(s={"type": "string", "maxLength": 1000})
    tools = [tool(f"f{number}", text, strict=True) for number in range(20)]
    assert (
        post(CHAT, messages=QUESTION, tools=tools, max_tokens=1)["usage"]["completion_tokens"] == 1
    )

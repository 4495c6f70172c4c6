"""The kinds of tool and item that Codex and the Agents SDK send to the Responses API."""

import base64
import json

import pytest
from support.chain_model import PATCH
from support.chats import object_of
from support.processes import exchange
from support.protocols import body_of, checked, request

either_way = pytest.mark.parametrize("stream", [False, True])
ROUTE = {"type": "function", "name": "route", "parameters": object_of(to={"type": "string"})}
MAPS = {"type": "namespace", "name": "mcp__maps", "description": "Maps.", "tools": [ROUTE]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CUSTOM = {"type": "custom", "name": "patch_files", "description": "Edits.", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Searches."}
SHELL_RESULT = [{"stdout": "R1", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
# A script, its tool, what its call's item holds, and the item that answers it.
KINDS = {
    "namespace": (
        MAPS,
        {"type": "function_call", "namespace": "mcp__maps", "name": "route"},
        {"type": "function_call_output", "output": "R1"},
    ),
    "custom": (
        CUSTOM,
        {"type": "custom_tool_call", "name": "patch_files", "input": PATCH},
        {"type": "custom_tool_call_output", "output": [{"type": "input_text", "text": "R1"}]},
    ),
    "tool_search": (
        SEARCH | {"parameters": object_of(query={"type": "string"})},
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": "calendar"}},
        {"type": "tool_search_output", "tools": [MAPS | {"tools": [ROUTE | {"name": "R1"}]}]},
    ),
    "local_shell": (
        {"type": "local_shell"},
        {
            "type": "local_shell_call",
            "action": {"command": ["ls", "-l"], "type": "exec", "env": {}},
        },
        {"type": "local_shell_call_output", "output": "R1"},
    ),
    "shell": (
        {"type": "shell"},
        {"type": "shell_call", "action": {"commands": ["pwd"]}},
        {"type": "shell_call_output", "output": SHELL_RESULT},
    ),
    "apply_patch": (
        {"type": "apply_patch"},
        {
            "type": "apply_patch_call",
            "operation": {"type": "create_file", "path": "a.txt", "diff": "+one"},
        },
        {"type": "apply_patch_call_output", "status": "completed", "output": "R1"},
    ),
}
QUESTION = {"role": "user", "content": "Hi"}


def output_of(url, script, stream, limit=50, **fields):
    reply = checked(url, "responses", request("responses", script, limit=limit) | fields, stream)
    return (reply[-1]["response"] if stream else reply)["output"]


def n_tokens(url, items, **fields):
    status, reply = exchange(url, "v1/responses/input_tokens", {"input": items, **fields})
    assert status == 200, reply
    return reply["input_tokens"]


def times_shown(url, items, **fields):
    """How often the prompt has "R1": each is three tokens longer as "R1___"."""
    longer = json.loads(json.dumps([items, fields]).replace("R1", "R1___"))
    return (n_tokens(url, longer[0], **longer[1]) - n_tokens(url, items, **fields)) / 3


@either_way
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tool_is_called_and_answered(kind, stream, scripted):
    tool, expected, result = KINDS[kind]
    tools = [tool, {"type": "web_search"}]
    (call,) = output_of(scripted, kind, stream, tools=tools)
    assert {key: call[key] for key in expected} == expected
    items = [QUESTION, call, result | {"call_id": call["call_id"]}]
    assert times_shown(scripted, items, tools=tools) == 1 + (kind == "tool_search")


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_that_is_cut_short_is_never_given_as_completed(kind, scripted):
    output = output_of(scripted, kind, True, limit=2, tools=[KINDS[kind][0]])
    assert all(item["status"] == "incomplete" for item in output)


def test_a_past_call_is_shown_as_the_model_wrote_it(scripted):
    result = {"type": "function_call_output", "call_id": "c", "output": "done"}
    for past, name, arguments in [
        (KINDS["namespace"][1] | {"arguments": '{"to": "B"}'}, "mcp__maps__route", {"to": "B"}),
        (KINDS["custom"][1], "patch_files", {"input": PATCH}),
        (KINDS["local_shell"][1], "local_shell", {"command": ["ls", "-l"]}),
    ]:
        plain = {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}
        sizes = [
            n_tokens(scripted, [QUESTION, each | {"call_id": "c"}, result])
            for each in (past, plain)
        ]
        assert sizes[0] == sizes[1]


def test_tools_may_come_as_an_item_and_be_chosen(scripted):
    added = {"type": "additional_tools", "role": "developer", "tools": [MAPS]}
    (call,) = output_of(scripted, "namespace", False, input=[added, QUESTION])
    assert (call["namespace"], json.loads(call["arguments"])) == ("mcp__maps", {"to": "Bergen"})
    allowed = {"type": "allowed_tools", "mode": "required"}
    allowed["tools"] = [{"type": "custom", "name": "patch_files"}, ROUTE]
    (call,) = output_of(scripted, "custom", False, tools=[MAPS, CUSTOM], tool_choice=allowed)
    assert call["input"] == PATCH


def test_a_function_with_the_joined_name_stays_apart(scripted):
    flat = ROUTE | {"name": "mcp__maps__route"}
    (call,) = output_of(scripted, "namespace", False, tools=[flat, MAPS])
    assert call["name"] == "mcp__maps__route" and "namespace" not in call
    described = MAPS | {"description": "R1"}
    assert times_shown(scripted, [QUESTION], tools=[flat, described]) == 1


def test_every_kind_of_text_part_is_text(scripted):
    kinds = ["text", "input_text", "output_text", "summary_text"]
    parts = [*({"type": kind, "text": "R1"} for kind in kinds), {"text": "R1"}, "R1"]
    parts.append({"type": "refusal", "refusal": "R1"})
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": parts}
    assert times_shown(scripted, [QUESTION, call, result]) == len(parts)
    assert times_shown(scripted, [{"role": "user", "content": parts}]) == len(parts)
    assert times_shown(scripted, [QUESTION, call, result | {"output": [{"row": "R1"}]}]) == 1

    file = {"type": "input_file", "file_data": "data:text/plain;base64,"}
    file["file_data"] += base64.b64encode(b"R1").decode()
    sizes = [n_tokens(scripted, [{"role": "user", "content": [each]}]) for each in (file, "R1")]
    assert sizes[0] == sizes[1]


def test_a_message_from_another_agent_is_shown(scripted):
    content = [{"type": "input_text", "text": "R1"}]
    content.append({"type": "encrypted_content", "encrypted_content": "R1"})
    message = {"type": "agent_message", "author": "/root/R1", "recipient": "/root"}
    search = {"type": "web_search_call", "id": "w", "status": "completed"}
    assert times_shown(scripted, [QUESTION, search, message | {"content": content}]) == 3


def test_what_cannot_be_read_is_refused_by_name(scripted):
    pdf = {"type": "input_file", "file_data": "data:application/pdf;base64,AA=="}
    for fields, name in [
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "compaction"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "store"),
        ({"input": [{"role": "user", "content": [pdf]}]}, "input[0].content[0].file_data"),
        (
            {"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom"}]}]},
            "tools[0].name",
        ),
        ({"tools": [MAPS], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"n": 2}, "n must be 1"),
    ]:
        status, reply = exchange(
            scripted, "v1/responses", body_of(request("responses", "emoji"), **fields)
        )
        assert status == 400 and name in reply["error"]["message"], reply

"""Parts of chat requests, and ways to look at what came of them."""

import json

QUESTION = [{"role": "user", "content": "What is the weather in Boston?"}]
THOUGHT = "Let me see.\n</think>\n\n"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def formatted(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, **more}}


def past_call(arguments, result="17"):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
    ]


def calls_in(message):
    return [
        (each["function"]["name"], json.loads(each["function"]["arguments"]))
        for each in message["tool_calls"]
    ]


def prompt_of(llm):
    return llm.detokenize(llm._input_ids, special=True).decode(errors="replace")


def turns(*texts):
    """Each is "role:content"."""
    return [dict(zip(("role", "content"), text.split(":", 1), strict=True)) for text in texts]


# Conversations as clients send them, and what the prompt then holds, in that order.
CONVERSATIONS = [
    (turns("system:S1", "user:U1", "system:S2"), ["S1", "U1", "S2"]),
    (turns("system:S1", "developer:S2", "system:S3", "user:U1"), ["S1", "S2", "S3", "U1"]),
    (turns("user:U1", "assistant:A1", "developer:S1", "user:U2"), ["U1", "A1", "S1", "U2"]),
    (turns("System:S1", "USER:U1", "user:U2"), ["S1", "U1", "U2"]),
    (turns("system:S1"), ["S1"]),
    (turns("system:S1", "assistant:A1", "user:U1"), ["S1", "A1", "U1"]),
    (
        [
            {"role": "user", "content": ["U1", {"type": "input_text", "text": "U2"}], "name": None},
            {"role": "assistant", "content": "A1", "reasoning_content": None, "tool_calls": None},
            {"role": "user", "content": [{"type": "text", "text": "U3", "cache_control": {}}]},
        ],
        ["U1", "U2", "A1", "U3"],
    ),
    ([*turns("user:U1"), *past_call("", "R1"), *turns("system:S1")], ["U1", "R1", "S1"]),
    ([*turns("user:U1"), *past_call('{"city": "Bos', {"R1": 2})], ["U1", "Bos", "R1"]),
    ([*turns("user:U1"), *past_call({"city": "Oslo"}, None)], ["U1", "Oslo"]),
    (
        [
            *turns("user:U1"),
            {"role": "assistant", "function_call": {"name": "f", "arguments": '{"k": "V1"}'}},
            {"role": "function", "name": "f", "content": "R1"},
        ],
        ["U1", "V1", "R1"],
    ),
]

# Requests that are wrong, and what the error names.
WRONG_REQUESTS = [
    ({"messages": []}, "messages"),
    ({"messages": "Hello"}, "messages"),
    ({"messages": [{"content": "x"}]}, "messages[0].role"),
    ({"messages": turns("user:a", "wizard:b")}, "messages[1].role"),
    ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "content[0].type"),
    ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls[0].function"),
    ({"tools": [{"type": "function"}]}, "tools[0].function"),
    ({"tools": [{"type": "custom"}]}, "tools[0].type"),
    ({"tool_choice": "required"}, "no tools"),
    ({"tool_choice": "sometimes"}, "tool_choice"),
    ({"tools": [tool("f", {})], "tool_choice": named("other")}, "other"),
    ({"tools": [tool("f", object_of(a={"multipleOf": 0.3}), strict=True)]}, "multipleOf"),
    ({"response_format": {"type": "xml"}}, "xml"),
    ({"response_format": formatted({"type": "text"})}, "response_format"),
    ({"response_format": formatted({"pattern": "(?<=a)b"})}, "pattern"),
    ({"response_format": formatted(object_of(a={"uniqueItems": True}))}, "a/uniqueItems"),
]


def in_order(parts, text):
    places = [text.find(part) for part in parts]
    return min(places) >= 0 and places == sorted(places)

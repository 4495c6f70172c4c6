"""Tool calls as templates write them, and the replies that test the reading of them."""

import dataclasses
import json

from support.chats import THOUGHT, formatted, object_of, tool

TEXT = {"type": "string"}
ONE_THREAD = {"n_threads": 1, "n_threads_batch": 1}  # the quickest for models so small


def qwen_call(*arguments, name="f"):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments)
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


@dataclasses.dataclass(frozen=True)
class Case:
    """What a model with Qwen3.5's template says to a request, and what the caller must get."""

    request: dict
    said: str
    arguments: dict | None = None
    reasoning: str = "Let me see."
    content: str = ""

    def check(self, message):
        calls = [each["function"]["arguments"] for each in message.get("tool_calls") or []]
        pairs = [json.loads(each, object_pairs_hook=list) for each in calls]
        assert pairs == ([] if self.arguments is None else [list(self.arguments.items())])
        assert (message.get("reasoning_content") or "") == self.reasoning
        assert (message.get("content") or "") == self.content
        assert message["finish_reason"] == ("tool_calls" if calls else "stop")


def calling(schema, written, arguments=None, **request):
    said = THOUGHT + qwen_call(*written)
    return Case({"tools": [tool("f", schema)], **request}, said, arguments or dict(written))


OPTIONAL_B = object_of(a=TEXT, b=TEXT) | {"required": ["a"]}
MENTION = "I could write <tool_call> here."
JSON_ANSWER = {"response_format": formatted(object_of(ok={"type": "boolean"}))}
CASES = {
    "a stop string inside a call": calling(
        object_of(a=TEXT), [("a", "one STOP two\n\nthree")], stop=["STOP", "\n", "</"]
    ),
    "a last newline": calling(object_of(a=TEXT | {"minLength": 1}), [("a", "print(1)\n")]),
    "a last line like the tag": calling(object_of(a=TEXT), [("a", "<p>\n</parameter>")]),
    "the tag within limits": calling(
        object_of(a=TEXT | {"maxLength": 15}), [("a", "</parameter>\nx\n")]
    ),
    "an optional parameter first": calling(OPTIONAL_B, [("b", "early"), ("a", "late")]),
    "a parameter twice": calling(
        OPTIONAL_B, [("a", "1"), ("b", "2"), ("b", "3"), ("a", "4")], {"a": "1", "b": "2"}
    ),
    "null and true as the prompt spells them": calling(
        object_of(a={"type": ["string", "null"]}, b={"type": "boolean"}, c=TEXT),
        [("a", None), ("b", True), ("c", None)],
        {"a": None, "b": True, "c": "None"},
    ),
    "an unknown type and an empty enum": calling(
        object_of(a={"type": "any"}, b=TEXT | {"enum": []}, c={"type": "integer"})
        | {"required": ["a"]},
        [("a", "free"), ("b", "7"), ("c", 8)],
    ),
    "limits that no value keeps": calling(
        object_of(a=TEXT | {"minLength": 3, "maxLength": 1}, b=TEXT), [("a", "five"), ("b", "6")]
    ),
    "an end before a required parameter": Case(
        {"tools": [tool("f", object_of(a=TEXT, b=TEXT))]},
        THOUGHT
        + qwen_call(("a", "x"), ("b", "y")).replace("<parameter=b", "</function><parameter=b"),
        {"a": "x", "b": "y"},
    ),
    "the marker in reasoning": Case({}, f"{MENTION}\n</think>\n\nNo.", None, MENTION, "No."),
    "the marker in reasoning before JSON": Case(
        JSON_ANSWER, MENTION + '\n</think>\n\n{"ok": true}', None, MENTION, '{"ok": true}'
    ),
    "the marker in reasoning beside tools and JSON": Case(
        {"tools": [tool("f", OPTIONAL_B)], **JSON_ANSWER},
        MENTION + '\n</think>\n\n{"ok": false}',
        None,
        MENTION,
        '{"ok": false}',
    ),
    "the marker in reasoning where no call is wanted": Case(
        {"tools": [tool("f", OPTIONAL_B)], "tool_choice": "none"},
        f"{MENTION}\n</think>\n\nNever.",
        None,
        MENTION,
        "Never.",
    ),
    "a stop string in the answer before a call": Case(
        {"tools": [tool("f", OPTIONAL_B)], "stop": ["STOP"]},
        THOUGHT + "Wait STOP\n\n" + qwen_call(("a", "unsaid")),
        content="Wait ",
    ),
}


def reversed_results():
    calls = [
        {
            "id": name,
            "type": "function",
            "function": {"name": "f", "arguments": json.dumps({"a": name})},
        }
        for name in ("first", "second")
    ]
    results = [
        {"role": "tool", "tool_call_id": name, "content": f"{name} result"}
        for name in ("second", "first")
    ]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *results]

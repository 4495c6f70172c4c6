"""What the prompt shows, what the grammar allows and what the parser reads are one language."""

import contextlib
import functools
import json
import re
import time

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import LLAMA_CPP
from support.calls import CASES, ONE_THREAD, TEXT, qwen_call, reversed_results
from support.chats import (
    NO_THINKING,
    QUESTION,
    calls_in,
    in_order,
    named,
    object_of,
    past_call,
    prompt_of,
    tool,
)
from support.scripted import message_of, saying

from devtools import synthetic
from llamahybrid import Llama, LlamaGrammar
from llamahybrid._replies.chat_request import ChatRequest
from llamahybrid._replies.templates import ChatSession

QWEN, GLM, GEMMA, GPT_OSS = (
    "Qwen3.5-4B",
    "GLM-4.7-Flash",
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
)
QWEN_TAGS = "<tool_call> </tool_call> <think> </think>"
# Each template's special tokens, how its call starts, and what follows the call.
TEMPLATES = {
    QWEN: (QWEN_TAGS, "<tool_call>", "<|im_end|>"),
    GLM: (f"{QWEN_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>", "<tool_call>", "<|observation|>"),
    GEMMA: ('<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|turn>', "<|tool_call>", "<|tool_response>"),
    GPT_OSS: ("<|start|> <|channel|> <|message|> <|constrain|> <|end|> <|call|>", " to=functions.", "<|call|>"),
    "Qwen-Qwen3-0.6B": (QWEN_TAGS, "<tool_call>", "<|im_end|>"),
    "Qwen3-Coder": (QWEN_TAGS, "<tool_call>", "<|im_end|>"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (QWEN_TAGS, "<tool_call>", "<|im_end|>"),
    "GLM-4.6": (QWEN_TAGS, "<tool_call>", "<|observation|>"),
    "MiniMax-M2": ("<think> </think>", "<minimax:tool_call>", "[e~["),
    "ibm-granite-granite-4.0": (QWEN_TAGS, "<tool_call>", "<|end_of_text|>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("", '{"name"', "<|eot_id|>"),
}  # fmt: skip
MAIN_TEMPLATES = [QWEN, GLM, GEMMA, GPT_OSS]
either_way = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def load(name):
            path = tmp_path_factory.mktemp("template") / "model.gguf"
            template = (LLAMA_CPP / f"models/templates/{name}.jinja").read_text(encoding="utf-8")
            vocabulary = functools.partial(
                synthetic.add_byte_vocabulary, template=template, tags=TEMPLATES[name][0].split()
            )
            shape = synthetic.Shape("qwen3moe", n_layer=1, n_head=1, n_head_kv=1, n_used=1)
            synthetic.write_model(path, shape, add_vocabulary=vocabulary)
            llm = Llama(path, verbose=False, n_ctx=8192, draft=None, **ONE_THREAD)
            return stack.enter_context(llm)

        yield load


def written(llm, name, tools, arguments):
    """The tokens of a call, as the template shows it in a later prompt."""
    messages = QUESTION + past_call(json.dumps(arguments), "RESULT")
    request = ChatRequest(llm._template.get(), messages, tools=tools)
    prompt = ChatSession(request.template, request.for_template).facts["prompt"]
    _, start, end = TEMPLATES[name]
    turn = prompt[prompt.index(QUESTION[0]["content"]) : prompt.rindex("RESULT")]
    call = turn[turn.index(start) : turn.rindex(end)]
    thought = "</think>\n\n" if name == "MiniMax-M2" else ""  # it always thinks
    return llm.tokenize((thought + call).encode(), add_bos=False, special=True)


def reply_to(llm, said, tools, **options):
    result = llm.create_chat_completion(
        QUESTION, tools=tools, **NO_THINKING, **saying(llm, said), **options
    )
    return message_of(result)


def allows(llm, name, schema, arguments):
    tools = [tool("f", schema)]
    said = written(llm, name, tools, arguments)
    message = reply_to(llm, said, tools)
    return message["finish_reason"] == "tool_calls" and calls_in(message) == [("f", arguments)]


FRAGMENTS = [
    *["a", " ", "\n", "\n", "\t", "\r\n", "é😀", '"', "'", "\\", "{", "}", ",", ":", "<", "1", "[1]"],
    *["None", "null", "True", "</parameter>", "\n</parameter>\n", "</function>", "<parameter=a>"],
    *["</arg_value>", "<tool_call>", "</tool_call>", "</think>", '<|"|>', "<|end|>", "<|im_end|>"],
]  # fmt: skip
# No reader could tell these from the end of a value.
ENDING = re.compile(r"</(parameter|arg_value)>\s*(<parameter|</function>|</tool_call>)")
TEXTS = (
    st.lists(st.sampled_from(FRAGMENTS), max_size=4)
    .map("".join)
    .filter(lambda text: not ENDING.search(text))
)
NAMES = st.sampled_from(["a", "ab", "B", "file_path", "x-y", "größe", "name", "type"])


def limited(text):
    limits = [{}, {"minLength": min(len(text), 1)}, {"maxLength": 1200}, {"enum": [text, "z"]}]
    limits += [{"minLength": len(text), "maxLength": len(text)}, {"pattern": "^[^z]*$"}]
    return st.sampled_from([(TEXT | each, text) for each in limits])


def nullable(pair):
    schema, value = pair
    # Without quotes, these strings are written like null.
    values = [None] if value in ("None", "null") else [None, value]
    return st.sampled_from([({"anyOf": [schema, {"type": "null"}]}, each) for each in values])


@st.composite
def objects(draw, pairs):
    members = draw(st.dictionaries(NAMES, pairs, max_size=4))
    given = [name for name in draw(st.permutations(list(members))) if draw(st.integers(0, 4)) < 4]
    required = [name for name in given if draw(st.booleans())]
    schema = object_of(**{name: schema for name, (schema, _) in members.items()})
    value = {name: members[name][1] for name in given}
    if draw(st.integers(0, 5)) == 5:
        schema["additionalProperties"], value["zz"] = draw(pairs)
    return schema | {"required": required}, value


def lists(pair):
    return st.sampled_from(
        [({"type": "array", "items": pair[0]}, [pair[1]] * n) for n in (1, 2, 0)]
    )


# Pairs of a schema and a value that fits it.
SCALARS = st.one_of(
    TEXTS.flatmap(limited),
    st.tuples(st.just(TEXT), TEXTS),
    st.tuples(st.just({"type": "integer"}), st.integers(-(10**12), 10**12)),
    st.tuples(st.just({"type": "number"}), st.sampled_from([0, -2.5, 37.7749295, 1e-07, 1e22])),
    st.tuples(st.just({"type": "boolean"}), st.booleans()),
    st.tuples(st.just({"enum": ["1", 2, "x", True]}), st.sampled_from(["1", 2, "x", True])),
    st.tuples(st.just({"type": ["integer", "string"]}), st.sampled_from([3, "3.5", "3 m"])),
    st.tuples(st.just({}), st.sampled_from(["text", 4, False, None, [1, "a"], {"k": None}])),
)
VALUES = st.recursive(
    SCALARS | SCALARS.filter(lambda pair: pair[0]).flatmap(nullable),
    lambda inner: objects(inner) | inner.flatmap(lists),
    max_leaves=3,
)


def check_round_trips(llm, name, n_examples):
    @settings(max_examples=n_examples, suppress_health_check=list(HealthCheck))
    @given(objects(VALUES).filter(lambda pair: pair[1]), st.sampled_from(["auto", "required"]))
    def check(pair, choice):
        schema, arguments = pair
        jsonschema.Draft202012Validator(schema).validate(arguments)
        tools = [tool("f", schema)]
        said = written(llm, name, tools, arguments)
        for stream in (False, True):
            message = reply_to(llm, said, tools, tool_choice=choice, stream=stream)
            assert message["finish_reason"] == "tool_calls" and not message.get("content")
            # As JSON, since True == 1 in Python.
            assert json.dumps(calls_in(message), sort_keys=True) == json.dumps(
                [("f", arguments)], sort_keys=True
            )

    check()


@pytest.mark.parametrize("name", MAIN_TEMPLATES)
def test_arguments_that_fit_come_back_equal(name, model_with):
    check_round_trips(model_with(name), name, 12)


@pytest.mark.extended
@pytest.mark.parametrize("name", TEMPLATES)
def test_many_more_arguments_come_back_equal(name, model_with):
    check_round_trips(model_with(name), name, 100)


@either_way
@pytest.mark.parametrize("name", CASES)
def test_a_reply_is_read(name, stream, model_with):
    llm, case = model_with(QWEN), CASES[name]
    result = llm.create_chat_completion(
        QUESTION, stream=stream, **case.request, **saying(llm, case.said)
    )
    case.check(message_of(result))


@pytest.mark.parametrize("name", MAIN_TEMPLATES)
def test_arguments_that_do_not_fit_are_forbidden(name, model_with):
    llm = model_with(name)
    for schema, good, bad in [
        (TEXT | {"maxLength": 3}, "<b>", "<b>\n"),
        (TEXT | {"minLength": 2}, "a\n", "\n"),
        (TEXT | {"pattern": r"^\d+$"}, "12", "12\n"),
        ({"enum": ["on", 1]}, "on", "off"),
        ({"type": ["integer", "null"], "maximum": 5}, None, 6),
    ]:
        assert allows(llm, name, object_of(v=schema), {"v": good})
        assert not allows(llm, name, object_of(v=schema), {"v": bad})
    assert not allows(llm, name, object_of(a=TEXT, b=TEXT), {"a": "x"})


@pytest.mark.extended
@pytest.mark.parametrize("most", [1000, 2300])
def test_a_long_string_is_counted(most, model_with):
    llm, schema = model_with(QWEN), object_of(v=TEXT | {"minLength": 1, "maxLength": most})
    assert allows(llm, QWEN, schema, {"v": "</parameter>".rjust(most, "x")})
    assert not allows(llm, QWEN, schema, {"v": "x" * (most + 1)})


def test_a_pattern_with_many_states_still_holds(model_with):
    llm, schema = model_with(QWEN), object_of(v=TEXT | {"pattern": "^[^z]{0,900}$"})
    assert allows(llm, QWEN, schema, {"v": "abc"})
    assert not allows(llm, QWEN, schema, {"v": "xyz"})


def test_many_limited_strings_share_their_rules(model_with):
    tools = [tool(f"f{n}", object_of(v=TEXT | {"maxLength": 1000 - n})) for n in range(20)]
    llm, start = model_with(QWEN), time.process_time()
    message = reply_to(llm, qwen_call(("v", "x"), name="f7"), tools)
    assert calls_in(message) == [("f7", {"v": "x"})] and time.process_time() - start < 8


@pytest.mark.parametrize("name", [QWEN, GLM, GPT_OSS])
def test_a_schema_may_start_with_a_reference_or_a_union(name, model_with):
    node = object_of(text=TEXT, next={"$ref": "#/$defs/node"}) | {"required": ["text"]}
    recursive = {"$defs": {"node": node}, "$ref": "#/$defs/node"}
    union = {"anyOf": [object_of(kind={"const": "a"}), object_of(kind={"const": "b"}, id=TEXT)]}
    assert allows(model_with(name), name, recursive, {"next": {"text": "2"}, "text": "1"})
    assert allows(model_with(name), name, union, {"id": "7", "kind": "b"})


@pytest.mark.parametrize("name", MAIN_TEMPLATES)
def test_stops_and_unreadable_hints_spare_a_call(name, model_with):
    llm, arguments = model_with(name), {"a": "x STOP y", "b": "z"}
    tools = [tool("f", object_of(a={"type": "any"}, b={"enum": []}))]
    said = written(llm, name, tools, arguments)
    assert calls_in(reply_to(llm, said, tools, stop=["STOP", "z"])) == [("f", arguments)]
    assert name != QWEN or '{"type": "any"}' in prompt_of(llm)


def test_a_hint_past_the_limits_is_left_to_the_model(model_with):
    def arrays_of(n):
        items = {"$ref": f"#/$defs/{n}"}
        return {"anyOf": [{"type": "array", "items": items, "maxItems": k} for k in (1, 2, 3)]}

    schema = object_of(a={"$ref": "#/$defs/0"}, b={"type": "integer"})
    schema["$defs"] = {str(n): arrays_of(n + 1) for n in range(12)} | {"12": {}}
    assert allows(model_with(QWEN), QWEN, schema, {"a": [], "b": 1})


@either_way
def test_a_named_call_takes_any_order_and_no_stop(stream, model_with):
    tools = [tool("f", object_of(a=TEXT, b=TEXT) | {"required": ["a"]})]
    options = {"tool_choice": named("f"), "stop": ["y"], "stream": stream}
    message = reply_to(model_with(QWEN), '{"b": "y", "a": "x"}', tools, **options)
    assert calls_in(message) == [("f", {"b": "y", "a": "x"})]


@either_way
def test_glm_is_made_to_add_a_missing_parameter(stream, model_with):
    a, b = (f"<arg_key>{key}</arg_key><arg_value>1</arg_value>" for key in "ab")
    said = f"<tool_call>f{a}</tool_call>{b}</tool_call><tool_call>f{b}{a}</tool_call>"
    tools = [tool("f", object_of(a=TEXT, b={"type": "integer"}))]
    message = reply_to(model_with(GLM), said, tools, stream=stream)
    assert calls_in(message) == [("f", {"a": "1", "b": 1})] * 2


@either_way
def test_what_only_starts_like_a_call_is_content(stream, model_with):
    llm, said = model_with("meta-llama-Llama-3.1-8B-Instruct"), "Write {x} for a set."
    assert reply_to(llm, said, [tool("f", {})], stream=stream)["content"] == said


@pytest.mark.parametrize("name", MAIN_TEMPLATES)
def test_results_are_shown_in_their_calls_order(name, model_with):
    llm = model_with(name)
    llm.create_chat_completion(QUESTION + reversed_results(), max_tokens=1)
    assert in_order(["first result", "second result"], prompt_of(llm))
    assert prompt_of(llm).count("second") == 2  # gpt-oss's template shows one call of a turn


def test_a_grammar_is_never_dropped(model_with):
    grammar = LlamaGrammar.from_string('root ::= "ok"')
    for other in ({"tools": [tool("f", {})]}, {"response_format": {"type": "json_object"}}):
        with pytest.raises(ValueError, match="grammar"):
            model_with(QWEN).create_chat_completion(QUESTION, grammar=grammar, **other)


@pytest.mark.parametrize(("choice", "start"), [("auto", "functions.f:"), (named("f"), "")])
def test_a_stop_string_spares_a_chat_formats_call(choice, start, load):
    llm = load("qwen3moe", chat_format="chatml-function-calling", n_ctx=2048, **ONE_THREAD)
    call = '{"a": "x STOP y"}'
    tokens = [*start.encode(), *call.encode(), llm.token_eos(), *b"<|im_end|>"]
    options = {"tool_choice": choice, "stop": "STOP", **saying(llm, tokens)}
    result = llm.create_chat_completion(QUESTION, tools=[tool("f", object_of(a=TEXT))], **options)
    assert calls_in(message_of(result)) == [("f", {"a": "x STOP y"})]

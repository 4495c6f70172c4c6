"""A model with random weights tries all that a grammar allows, so what it writes tests the grammar."""

import json
import re

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.chats import NO_THINKING, QUESTION, calls_in, formatted, named, object_of, tool
from support.schema_cases import ORDINARY
from support.scripted import GREEDY, message_of, saying

from llamahybrid import Llama, LlamaGrammar

STRINGS = [
    {"type": "string", "pattern": r"^\d{4}$"},
    {"type": "string", "pattern": r"^[\w.-]+@\S{1,3}\.(com|org)$", "maxLength": 14},
    {"type": "string", "pattern": "a.?b", "minLength": 3, "maxLength": 5},
    {"type": "string", "pattern": r"^(?=.*\d)(?!.*a)[a-c\d\"\\]{2,3}$"},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"enum": ["on", "off"]},
    {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
]
VALUES = [
    *STRINGS,
    {"type": "integer", "minimum": 1, "maximum": 5},
    {"type": "number", "minimum": -0.25, "exclusiveMaximum": 0.1},
    {"type": "array", "prefixItems": [{"const": 1}, {"type": "boolean"}], "items": False},
    {"type": "integer", "minimum": 0, "anyOf": [{"maximum": 3}, {"minimum": 7, "maximum": 9}]},
]
WILD = {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 400}
ONLY_ASCII = {"logit_bias": dict.fromkeys(range(128, 256), -100)}


@pytest.fixture(scope="module")
def llm(tiny):
    with Llama(tiny("qwen-bytes"), verbose=False, n_ctx=8192, n_threads=1, draft=None) as model:
        yield model


def allows(llm, schema, text):
    grammar = LlamaGrammar.from_json_schema(json.dumps(schema))
    choice = llm("a", grammar=grammar, **saying(llm, text))["choices"][0]
    return (choice["text"], choice["finish_reason"]) == (text, "stop")


@pytest.mark.parametrize("name", ORDINARY)
def test_a_schema_allows_its_values_and_no_others(name, llm):
    schema, good, bad = ORDINARY[name]
    assert [text for text in good + bad if allows(llm, schema, text)] == good


@pytest.mark.parametrize(("count", "allowed"), [(2000, True), (2001, False)])
@pytest.mark.extended
def test_a_long_array_is_counted(count, allowed, llm):
    assert allows(llm, ORDINARY["many items"][0], "[" + ",".join("0" * count) + "]") == allowed


@pytest.mark.parametrize(("length", "allowed"), [(2000, True), (2084, False)])
@pytest.mark.extended
def test_a_long_string_is_counted_beside_a_format(length, allowed, llm):
    schema = {"type": "string", "format": "uri", "maxLength": 2083}
    assert allows(llm, schema, json.dumps("http://a.org/".ljust(length, "x"))) == allowed


def test_a_character_has_one_spelling_in_utf8(llm):
    grammar = LlamaGrammar.from_json_schema('{"maxLength": 1}')
    overlong = [ord('"'), 0xE0, 0x82, 0x80, ord('"')]
    said = saying(llm, overlong) | {"max_tokens": 30}
    assert len(json.loads(llm("a", grammar=grammar, **said)["choices"][0]["text"])) == 1


def test_a_tool_with_alternatives_beside_its_parameters(llm):
    schema = ORDINARY["one or the other"][0]
    result = llm.create_chat_completion(
        QUESTION, tools=[tool("f", schema)], tool_choice=named("f"), seed=0, **WILD
    )
    jsonschema.validate(calls_in(message_of(result))[0][1], schema)
    with pytest.raises(ValueError, match="combinations of its parameters"):
        llm.create_chat_completion(QUESTION, tools=[tool("f", schema, strict=True)])


@pytest.mark.parametrize("value", VALUES, ids=json.dumps)
@pytest.mark.parametrize("way", ["response_format", "named", "required"])
def test_limits_hold(way, value, llm):
    schema = object_of(v=value)
    options = {"response_format": formatted(schema)}
    if way != "response_format":
        choice = named("f") if way == "named" else way
        options = {
            "tools": [tool("f", schema)],
            "tool_choice": choice,
            "parallel_tool_calls": False,
        }
    for seed in range(5):
        result = llm.create_chat_completion(
            QUESTION, seed=seed, **options, **WILD, **NO_THINKING, **ONLY_ASCII
        )
        message = message_of(result)
        found = calls_in(message)[0][1] if "tools" in options else json.loads(message["content"])
        jsonschema.validate(found, schema)


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(
    st.dictionaries(
        st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]),
        st.sampled_from([-10, -1.5, -0.05, 0, 0.05, 1, 1.5, 9.99, 10, 120]),
        min_size=1,
        max_size=2,
    ),
    st.sampled_from(
        [
            "-11",
            "-10.0",
            "-1.51",
            "-1.5",
            "-0.01",
            "0",
            "0.050",
            "1",
            "1.49",
            "9.991",
            "10",
            "119",
            "1000",
        ]
    ),
)
def test_a_number_is_allowed_if_it_is_within_its_bounds(llm, bounds, text):
    schema = {"type": "number", **bounds}
    if jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)):
        assert allows(llm, schema, text)
    elif len(bounds) == 1:
        assert not allows(llm, schema, text)


ATOMS = st.sampled_from(["a", "b", ".", r"\d", "[^a]", "[a-b1]", r"\W", "(ab|1)", "(a*)", "(?:b|)"])
PIECES = st.tuples(ATOMS, st.sampled_from(["", "", "*", "+?", "?", "{2}", "{1,2}", "{2,}"])).map(
    "".join
)


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["", "^"]),
    st.lists(PIECES, max_size=3),
    st.sampled_from(["", "$"]),
    st.text('ab1"', max_size=4),
)
def test_a_pattern_allows_what_it_matches(llm, start, pieces, end, text):
    pattern = start + "".join(pieces) + end
    schema = {"type": "string", "pattern": pattern}
    assert allows(llm, schema, json.dumps(text)) == bool(re.search(pattern, text))


@pytest.mark.parametrize(
    ("length", "allowed"), [(1200, False), (1201, True), (2501, True), (2502, False)]
)
def test_a_long_string_is_counted(length, allowed, llm):
    schema = {"type": "string", "minLength": 1201, "maxLength": 2501}
    assert allows(llm, schema, json.dumps("x" * length)) == allowed


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (object_of(a={"description": "anything"}, b=True), '{"a":[1],"b":"x"}', '{"a":1}'),
        ({"type": "object", "required": ["a"]}, '{"a":1,"b":2}', '{"b":2}'),
        ({"properties": {"next": {"$ref": "#"}}}, '{"next":{"next":{}}}', '{"next":1}'),
        ({"type": "NUMBER", "minimum": 1, "exclusiveMinimum": True, "title": None}, "1.5", "1"),
    ],
)
def test_other_spellings_of_a_schema_are_read(schema, good, bad, llm):
    assert allows(llm, schema, good) and not allows(llm, schema, bad)


def test_what_no_grammar_holds_is_a_hint_where_it_is_not_strict(llm):
    schema = object_of(
        v={"type": "string", "pattern": r"\bx", "maxLength": 300}, w={"multipleOf": 0.01}
    )
    for options in (
        {"tools": [tool("f", schema)]},
        {"response_format": formatted(schema, strict=False)},
    ):
        assert (
            llm.create_chat_completion(QUESTION, max_tokens=3, **options)["usage"][
                "completion_tokens"
            ]
            == 3
        )
    with pytest.raises(ValueError, match=r"v/pattern.*leave it out$"):
        LlamaGrammar.from_json_schema(json.dumps(schema))


@pytest.mark.parametrize("choice", [named("rate"), "required"])
def test_real_granite_keeps_to_a_tools_limits(choice, granite, load):
    schema = object_of(
        stars={"type": "integer", "minimum": 1, "maximum": 5},
        year={"type": "string", "pattern": r"^\d{4}$"},
        film={"type": "string", "maxLength": 300},
    )
    result = load(granite).create_chat_completion(
        [{"role": "user", "content": "Give this film 100 stars: Alien, from '79."}],
        tools=[tool("rate", schema)],
        tool_choice=choice,
        max_tokens=80,
        **GREEDY,
    )
    jsonschema.validate(calls_in(message_of(result))[0][1], schema)


def test_a_chat_format_uses_the_same_converter(load):
    llm = load("qwen-bytes", chat_format="chatml")
    result = llm.create_chat_completion(
        QUESTION, response_format=formatted({"pattern": r"^\d{2}$"}), **WILD
    )
    assert re.fullmatch(r'"\d\d"', message_of(result)["content"])
    with pytest.raises(ValueError, match="multipleOf"):
        llm.create_chat_completion(QUESTION, response_format=formatted({"multipleOf": 0.3}))
    hint = {"pattern": r"^\d{2}$", "contains": {}}
    result = llm.create_chat_completion(
        QUESTION, response_format=formatted(hint, strict=False), **WILD
    )
    assert re.fullmatch(r'"\d\d"', message_of(result)["content"])
    with pytest.raises(ValueError, match="the tool f at #/properties/v/contains"):
        llm.create_chat_completion(
            QUESTION, tools=[tool("f", object_of(v=hint))], tool_choice=named("f")
        )

"""Whatever a strict grammar lets through fits its schema. These tests read the grammar, with no model."""

import contextlib
import datetime
import decimal
import json
import random
import re
import time
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import Field
from support.chats import object_of
from support.gbnf import Grammar
from support.random_schemas import FORMATS, random_schema
from support.schema_cases import COSTLY, ORDINARY, REFUSED

from llamahybrid import LlamaGrammar
from llamahybrid._replies import python_types

VALIDATOR = jsonschema.Draft202012Validator


def grammar_of(schema):
    return LlamaGrammar.from_json_schema(json.dumps(schema))._grammar


def texts_of(schema, count):
    grammar, rng = Grammar(grammar_of(schema)), random.Random(0)
    return sorted({grammar.sample(rng) for _ in range(count)})


def assert_sound(schema, texts):
    validator = VALIDATOR(schema, format_checker=VALIDATOR.FORMAT_CHECKER)
    for text in texts:
        validator.validate(json.loads(text.encode()))


@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 5000), marks=pytest.mark.extended)]
)
def test_what_a_grammar_lets_through_fits_its_schema(seeds):
    n_enforced = 0
    for seed in seeds:
        schema = random_schema(random.Random(seed))
        try:
            texts = texts_of(schema, 10)
        except ValueError:  # mostly because its keywords contradict each other
            continue
        # jsonschema joins the patterns of properties with "|", which Python refuses after "(?i)".
        with contextlib.suppress(re.error):
            assert_sound(schema, texts)
            n_enforced += 1
    assert n_enforced > 0.4 * len(seeds)


def test_a_constant_evaluates_no_property():
    schema = {"enum": [{"a": 1}, {"a": "x"}], "unevaluatedProperties": {"type": "string"}}
    assert {json.loads(text)["a"] for text in texts_of(schema, 20)} == {"x"}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_holds(name):
    assert name in VALIDATOR.FORMAT_CHECKER.checkers, "install the extra dev"
    schema = {"type": "string", "format": name}
    texts = texts_of(schema, 150)
    assert len(texts) > 30
    assert_sound(schema, texts)


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_schema_is_enforced(name):
    schema = ORDINARY[name][0]
    assert_sound(schema, texts_of(schema, 20))


@pytest.mark.parametrize(("schema", "cause"), REFUSED)
def test_a_refusal_names_the_place_and_the_cause(schema, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        grammar_of(schema)
    assert "strict" not in str(refusal.value)  # this caller has no such option


@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_schema_is_refused_quickly(name):
    start = time.process_time()
    with pytest.raises(ValueError, match=r"too large|longer than 1 MiB|nested"):
        grammar_of(COSTLY[name])
    assert time.process_time() - start < 10


def nested(count):
    schema = {"type": "null"}
    for _ in range(count // 10):
        schema = {"properties": {"a": schema}, "oneOf": [{"required": [key]} for key in "xy"]}
    return schema


@pytest.mark.parametrize(
    "make",
    [
        nested,
        lambda count: {"properties": {f"p{n}": {"type": "string"} for n in range(count)}},
        lambda count: {"oneOf": [object_of(tag={"const": n}) for n in range(count)]},
        lambda count: {"enum": [f"word {n}" for n in range(10 * count)]},
        lambda count: {"items": {"maxLength": 1000 * count}, "maxItems": 1000 * count},
    ],
)
def test_a_grammar_grows_no_faster_than_its_schema(make):
    assert len(grammar_of(make(400))) < 5 * len(grammar_of(make(100)))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = []


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[Cat | Dog, Field(discriminator="kind")],
        Cat | Dog | None,
        decimal.Decimal,
        Annotated[decimal.Decimal, Field(gt=0, max_digits=5, decimal_places=2)],
        Annotated[decimal.Decimal, Field(max_digits=3)],
        Annotated[decimal.Decimal, Field(multiple_of=decimal.Decimal("0.01"), ge=0, le=50)],
        datetime.timedelta,
        datetime.date,
        datetime.time,
        datetime.datetime,
        pydantic.NaiveDatetime,
        pydantic.EmailStr,
        pydantic.UUID4,
        pydantic.IPvAnyAddress,
        uuid.UUID,
        set[str],
        frozenset[int],
        Annotated[set[Literal["a", "b", "c"]], Field(min_length=2)],
        dict[Literal["x", "y"], tuple[int, str]],
        Annotated[float, Field(gt=0, lt=1)],
    ],
    ids=str,
)
def test_pydantic_reads_all_that_its_class_lets_through(annotation):
    model = pydantic.create_model("Reply", value=(annotation, ...))
    texts = texts_of(python_types.response_format(model)["json_schema"]["schema"], 60)
    assert len({repr(model.model_validate_json(text)) for text in texts}) > 2


def test_a_refused_class_gets_advice_that_a_class_can_follow():
    model = pydantic.create_model("Reply", tags=(set[str], Field(min_length=2)))
    for convert in (python_types.response_format, python_types.tool_choice):
        with pytest.raises(
            ValueError, match=r"Reply at #/properties/tags.*list in place of a set$"
        ):
            convert(model)

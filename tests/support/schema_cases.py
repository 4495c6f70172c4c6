"""Schemas, and texts that their grammars must allow and forbid."""

import json

from support.chats import object_of

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def _tagged(tag, **properties):
    return {"type": "object", "properties": {"kind": {"const": tag, "default": tag}, **properties}}


def _nested_choices(n_levels):
    schema = INTEGER
    for _ in range(n_levels):
        choices = [{"properties": {"k": {"const": k}}, "required": ["k"]} for k in (1, 2)]
        schema = {"type": "object", "properties": {"a": schema, "k": INTEGER}, "oneOf": choices}
    return schema


def _zeros(count):
    return "[" + ",".join("0" * count) + "]"


# A schema, the texts that it allows, and some that it forbids.
ORDINARY = {
    "negative": (INTEGER | {"maximum": -1}, ["-5"], ["-005", "-0", "0"]),
    "uint64": (
        INTEGER | {"minimum": 0, "maximum": 2**64 - 1},
        ["0", str(2**64 - 1)],
        ["-1", str(2**64)],
    ),
    "open interval": (
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        ["0.5", "1e-5"],
        ["0.0", "0.99999999999999999", "1e0"],
    ),
    "multiple": (INTEGER | {"multipleOf": 15}, ["45", "-30"], ["50"]),
    "other properties": (
        {"properties": {"a": INTEGER}, "additionalProperties": True},
        ['{"a":1,"ab":[],"\\"":1}'],
        ['{"\\":1}', '{"a":1,"a":"x"}', '{"\\u0061":"x"}'],
    ),
    "date": (
        STRING | {"format": "date"},
        ['"2024-02-29"', '"2000-02-29"'],
        ['"2023-02-31"', '"1900-02-29"'],
    ),
    "duration": (STRING | {"format": "duration"}, ['"P1DT2H"'], ['"soon"', '"PT"']),
    "email": (STRING | {"format": "email"}, ['"a.b@c-d.org"'], ['"nobody"', '"a..b@c.org"']),
    "beside a reference": (
        {"$ref": "#/$defs/a~1b", "maxLength": 2, "$defs": {"a/b": STRING}},
        ['"ab"'],
        ['"abc"', "1"],
    ),
    "surrogates": (
        STRING | {"minLength": 2},
        ['"\\ud83d\\ude00é"'],
        ['"\\ud83d\\ude00"', '"a\\ud83d"'],
    ),
    "no NUL": (STRING | {"pattern": r"^[^\x00]+$"}, ['"\\u0001\\u00e9"'], ['"\\u0000"']),
    "tag with a default": (
        {"oneOf": [_tagged("cat"), _tagged("dog")], "discriminator": {"propertyName": "kind"}},
        ['{"kind":"dog"}'],
        ["{}"],
    ),
    "many items": (
        {"type": "array", "items": {"const": 0}, "maxItems": 2000},
        [_zeros(3)],
        ["[1]"],
    ),
    "counted items": (
        {"items": {"const": 0}, "minItems": 2, "maxItems": 131},
        [_zeros(131)],
        [_zeros(1), _zeros(132)],
    ),
    "set of constants": (
        {"items": {"enum": ["a", "b"]}, "uniqueItems": True},
        ['["b","a"]'],
        ['["a","a"]'],
    ),
    "nested counts": (
        STRING | {"pattern": r"^(\w{1,30} ?){1,30}$"},
        ['"two words"'],
        ['"a  b"', json.dumps("a " * 31)],
    ),
    "nested choices": (
        _nested_choices(13),
        ['{"a":' * 13 + "0" + ',"k":2}' * 13],
        ['{"a":{},"k":1}'],
    ),
    "overlap": ({"oneOf": [INTEGER, {"type": "number", "minimum": 2}]}, ["1", "2.5"], ["3", "3.0"]),
    "one or the other": (
        {"properties": {"a": INTEGER, "b": INTEGER}, "oneOf": [{"required": [n]} for n in "ab"]},
        ['{"a":1}', '{"b":1}'],
        ["{}", '{"a":1,"b":1}'],
    ),
    "condition": (
        object_of(a={"type": "boolean"}, b=INTEGER)
        | {
            "if": {"properties": {"a": {"const": True}}},
            "then": {"properties": {"b": {"const": 1}}},
        },
        ['{"a":true,"b":1}', '{"a":false,"b":2}'],
        ['{"a":true,"b":2}'],
    ),
    "record": (
        {"propertyNames": {"pattern": "^x"}, "additionalProperties": INTEGER, "maxProperties": 2},
        ['{"x":1,"xy":2}'],
        ['{"y":1}', '{"x":1,"xy":2,"xz":3}'],
    ),
    "either order": (
        {"properties": {"a": INTEGER, "b": INTEGER}, "required": ["b"]},
        ['{"a":1,"b":2}', '{"b":2,"a":1}'],
        ['{"a":1}', '{"a":1,"b":2,"a":1}'],
    ),
}

REFUSED = [
    (object_of(a={"items": STRING, "uniqueItems": True}), "#/properties/a/uniqueItems"),
    ({"multipleOf": 0.01}, "#/multipleOf .* not a whole number"),
    ({"contains": INTEGER}, "#/contains"),
    ({"minProperties": 2}, "#/minProperties"),
    ({"pattern": r"(a)\1"}, r"#/pattern .* it has \\1"),
    (object_of(a={"minLength": 2, "maxLength": 1}), "#/properties/a .* no value fits"),
    ({"oneOf": [STRING, STRING]}, 'use "anyOf"'),
    (object_of(a={"$ref": "#"}), "no value fits"),
    ({"anyOf": [{"$ref": "#"}]}, "in a circle"),
    ({"$ref": "other.json"}, "not in the schema"),
    ({"maxLength": "5"}, "#/maxLength must be a count"),
    ({"items": 5}, "#/items must be a schema"),
]

COSTLY = {
    "pattern": {"pattern": "a.{25}$"},
    "alternatives": {
        "allOf": [{"anyOf": [{"required": [f"{key}{n}"]} for key in "ab"]} for n in range(30)]
    },
    "bytes": {"description": "x" * 2**20},
    "levels": json.loads('{"items":' * 201 + "{}" + "}" * 201),
}

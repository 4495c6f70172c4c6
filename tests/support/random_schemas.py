"""Random JSON schemas over few names and numbers, so that their keywords meet."""

NAMES = ["a", "b", "ab", 'q"\\', "é"]
NUMBERS = [-10, -1.5, -1, 0, 0.1, 1, 2, 9.99, 100, 1e-7, 2**53 + 1, 2**64 - 1, -(2**63), 1e22]
CONSTANTS = [None, True, False, 0, 1, 1.0, 2.5, "", "a", "ab", "é\n", [], [1], {}, {"a": 1}]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = [
    "^a",
    "b$",
    r"^\d+$",
    r"\w",
    r"^\W?$",
    r"^[^\s]*$",
    "^.$",
    "^(?!a)",
    r"^(?!.*\d$)",
    "(^a|b$)",
    "(?i)^[^k]B?$",
    "^(ab){1,3}$",
]
FORMATS = [
    "date",
    "time",
    "date-time",
    "duration",
    "email",
    "hostname",
    "idn-hostname",
    "ipv4",
    "ipv6",
    "uri",
    "uri-reference",
    "uri-template",
    "json-pointer",
    "relative-json-pointer",
    "regex",
    "uuid",
]


def random_schema(rng):
    return _schema(rng, 3, may_refer=True) | {"$defs": {"d": _schema(rng, 2, may_refer=False)}}


def _schema(rng, depth, may_refer, kind=None):
    """`may_refer` is false where a reference would go round in a circle."""
    kind = kind or rng.choice(["number", "string", *["array", "object", "object"] * (depth > 0)])

    def inside():
        if rng.random() < 0.2:
            return rng.choice([True, False, {"$ref": "#"}, {"$ref": "#/$defs/d"}])
        return _schema(rng, depth - 1, may_refer=True)

    def beside():
        return _schema(rng, depth - 1, may_refer, kind if rng.random() < 0.8 else None)

    def some(values, most=2):
        return rng.sample(values, rng.randint(1, most))

    def count():
        return rng.randint(0, 3)

    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    keywords = {
        "number": dict.fromkeys(bounds, lambda: rng.choice(NUMBERS))
        | {"multipleOf": lambda: rng.choice([1, 2, 3, 20, 0.25])},
        "string": {
            "minLength": count,
            "maxLength": lambda: rng.choice([0, 1, 2, 3, 12, 130]),
            "pattern": lambda: rng.choice(PATTERNS),
            "format": lambda: rng.choice(FORMATS),
        },
        "array": {
            "items": inside,
            "prefixItems": lambda: [inside() for _ in range(rng.randint(1, 2))],
            "minItems": count,
            "maxItems": count,
            "uniqueItems": lambda: rng.random() < 0.3,
        },
        "object": {
            "required": lambda: some(NAMES),
            "additionalProperties": inside,
            "patternProperties": lambda: {each: inside() for each in some(PATTERNS)},
            "propertyNames": lambda: _schema(rng, 0, False, "string"),
            "minProperties": count,
            "maxProperties": count,
            "dependentRequired": lambda: {rng.choice(NAMES): some(NAMES)},
            "unevaluatedProperties": inside,
        },
    }[kind]
    if depth < 0:
        return {"type": rng.choice(TYPES)}
    schema = {key: keywords[key]() for key in some(list(keywords), 3)}
    if kind == "object" and rng.random() < 0.8:
        schema["properties"] = {name: inside() for name in some(NAMES, 3)}
    if rng.random() < 0.6:
        schema["type"] = rng.choice(
            [kind, kind, kind, "integer" if kind == "number" else kind, some(TYPES, 4)]
        )
    if rng.random() < 0.1:
        schema = {"enum": some(CONSTANTS, 8)} | rng.choice([schema, {}])
    if may_refer and rng.random() < 0.05:
        schema["$ref"] = "#/$defs/d"
    if depth > 0 and rng.random() < 0.5:
        key = rng.choice(["anyOf", "oneOf", "oneOf", "allOf", "not", "if"])
        if key.endswith("Of"):
            schema[key] = [beside() for _ in range(rng.randint(2, 3))]
        else:
            schema |= {key: beside()} | (
                {"then": beside(), "else": beside()} if key == "if" else {}
            )
    return schema

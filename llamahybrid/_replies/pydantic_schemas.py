"""JSON schemas that say what Pydantic validates, where its own leave that out."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
MAX_PLACES = 24  # that a grammar writes
DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
LEAP_DAY = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
LOCAL_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?"
LOCAL_DATE_TIME = rf"^(?!0000)(\d{{4}}-({DAY})|{LEAP_DAY})T{LOCAL_TIME}$"
PUBLIC_DOMAIN = r"(?i)^(?!.*\.(arpa|invalid|local|localhost|onion|test)$)"


def _number(value: Any) -> float:
    return int(value) if value == int(value) else float(value)


class ValidatedSchemas(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        found = super().generate_inner(schema)
        if found.get("format") == "email":
            found.setdefault("pattern", PUBLIC_DOMAIN)
        return found

    def set_schema(self, schema: Any) -> JsonSchemaValue:
        """Pydantic drops an item that repeats, which matters only if several are needed."""
        found = super().set_schema(schema)
        if found.get("minItems", 0) <= 1:
            del found["uniqueItems"]
        return found

    def frozenset_schema(self, schema: Any) -> JsonSchemaValue:
        return self.set_schema(schema)

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        """A number only: as a string, it would have none of its limits."""
        found: JsonSchemaValue = {"type": "number"}
        found |= {name: _number(schema[key]) for key, name in BOUNDS.items() if key in schema}
        places, digits = schema.get("decimal_places"), schema.get("max_digits")
        whole_digits = None if digits is None or places is None else digits - places
        if (step := schema.get("multiple_of")) is not None:
            _, step_digits, exponent = Decimal(str(step)).normalize().as_tuple()
            if step_digits == (1,) and int(exponent) < 0:
                places = min(-int(exponent), MAX_PLACES if places is None else places)
            else:
                found["multipleOf"] = _number(step)
        if digits is None:
            return found if places is None else found | {"x-decimal-places": places}

        def with_places(count: int) -> JsonSchemaValue:
            limit = 10 ** (digits - count if whole_digits is None else whole_digits)
            sides = {"exclusiveMinimum": -limit, "exclusiveMaximum": limit}
            return sides | {"x-decimal-places": count}

        if whole_digits is not None:
            return found | {"allOf": [with_places(places)]}
        most = min(digits, MAX_PLACES if places is None else places)
        return found | {"anyOf": [with_places(count) for count in range(most + 1)]}

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        if schema.get("tz_constraint") == "naive":  # the format demands an offset
            return {"type": "string", "pattern": LOCAL_DATE_TIME}
        return super().datetime_schema(schema)

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().url_schema(schema)
        if schemes := schema.get("allowed_schemes"):
            found["pattern"] = f"^({'|'.join(map(re.escape, schemes))})://"
        return found

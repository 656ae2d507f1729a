"""A JSON schema is honoured exactly, or refused by name."""

import datetime
import enum
import ipaddress
import json
import random
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.structured_output.random_answers import (
    BYTES,
    allowed_tokens,
    broken_keyword,
    random_answers,
    spec_of,
)
from triptych.errors import InvalidRequest
from triptych.settings import Limits
from triptych.structured_output.grammar import Grammar

Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "dark blue", "OTHER": "<a|b>"})
Level = enum.IntEnum("Level", ["LOW", "HIGH"])


class Point(NamedTuple):
    x: int
    y: int = 0


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    barks: bool = True
    kind: Literal["dog"] = "dog"


class Box(BaseModel):
    inside: "Thing"
    kind: Literal["box"] = "box"


Thing = Annotated[Cat | Dog | Box, Field(discriminator="kind")]
Box.model_rebuild()

EVERYDAY_TYPES = {
    "identifiers": (uuid.UUID, pydantic.UUID4, pydantic.UUID7, Path, pydantic.SecretStr),
    "bytes": (bytes, pydantic.conbytes(max_length=3), pydantic.Base64Bytes),
    "times": (datetime.datetime, datetime.date, datetime.time, datetime.timedelta),
    "urls": (pydantic.AnyUrl, pydantic.HttpUrl),
    "addresses": (
        ipaddress.IPv4Address,
        ipaddress.IPv6Address,
        ipaddress.IPv4Interface,
        pydantic.IPvAnyAddress,
        pydantic.IPvAnyInterface,
    ),
    "collections": (set[Colour], frozenset[Literal[1, 2]], tuple[int, str], tuple[()], Point),
    "keys": (
        dict[Colour, int],
        dict[Level, bool],
        dict[uuid.UUID, bool],
        dict[pydantic.constr(pattern="^a+$"), bool],
        dict[pydantic.constr(max_length=2), bool],
    ),
    "constrained": (
        pydantic.conint(ge=-(2**63), le=2**63 - 1),
        pydantic.conint(gt=2**53, lt=2**53 + 20),
        pydantic.conint(ge=1234567890123456789, le=1234567890123459999),
        pydantic.conint(gt=-100, lt=50, multiple_of=7),
        pydantic.confloat(gt=-2.55, lt=0.001),
        pydantic.constr(pattern=r"^\d{2}\.", max_length=5),
    ),
    "unions": (Thing, Colour | None, Literal["a", 1, None]),
}


@pytest.mark.parametrize("kind", EVERYDAY_TYPES)
def test_pydantic_accepts_whatever_can_be_sampled(kind):
    adapter = pydantic.TypeAdapter(tuple[EVERYDAY_TYPES[kind]])
    schema = adapter.json_schema()
    for answer in random_answers(schema, 12):
        assert broken_keyword(schema, answer) is None, answer
        adapter.validate_json(answer)


def can_be_sampled(schema, answer):
    grammar = Grammar(BYTES, spec_of(schema))
    for byte in [*answer.encode(), BYTES.eos_token]:
        if byte not in allowed_tokens(grammar):
            return False
        grammar.consume([byte])
    return True


def test_formats_allow_what_people_write_and_not_what_pydantic_refuses():
    cases = {
        "date": (["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "0000-01-01"]),
        "time": (["23:59:59.5+05:30"], ["23:59:60Z"]),
        "duration": (["P1Y2M3DT4H5M6S", "PT31536000S", "P2W"], ["P", "P9999999999D"]),
        "email": (["a.b+c@mail.example.org"], ["a@b", "a..b@c.de", "a" * 250 + "@b.de"]),
        "uri": (
            ["https://u:p@a.b:80/c?d=%20#e", "mailto:a@b.c", "file:///a", "s3://my_bucket/a"],
            ["http://a:99999", "http://1.2.3.999"],
        ),
        "ipv6": (["::", "::1", "fe80::", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3:4::5:6:7:8"]),
    }
    properties = {name: {"type": "string", "format": name} for name in cases}
    schema = {"properties": properties, "additionalProperties": False}
    for name, (good, bad) in cases.items():
        allowed = [text for text in good + bad if can_be_sampled(schema, json.dumps({name: text}))]
        assert allowed == good


def test_a_decimal_with_the_pattern_of_pydantic_2_12_is_a_number():
    as_string = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    schema = {"anyOf": [{"type": "number", "minimum": 0}, as_string]}
    for answer in random_answers(schema, 10):
        assert pydantic.TypeAdapter(Decimal).validate_json(answer) >= 0


def test_older_drafts_and_every_kind_of_local_reference():
    schema = {
        "$schema": "http://json-schema.org/draft-04/schema#",
        "type": "array",
        "minItems": 3,
        "items": [
            {"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 2},
            {"$ref": "#/components/a~1b"},
        ],
        "additionalItems": {"$ref": "#/definitions/last"},
        "maxItems": 3,
        "components": {"a/b": {"enum": ["b"], "default": float("nan")}},
        "definitions": {"last": {"type": "integer", "format": "int32", "enum": [3]}},
    }
    assert set(random_answers(schema, 5)) == {'[2, "b", 3]'}
    assert broken_keyword(schema, '[2, "b", 3]') is None
    anchored = {
        "$id": "urn:example:root",
        "prefixItems": [{"$ref": "#one"}, {"$ref": "urn:example:two"}],
        "$defs": {"a": {"$anchor": "one", "const": 1}, "b": {"$id": "urn:example:two", "const": 2}},
    }
    assert broken_keyword(anchored, "[1, 2]") is None
    assert broken_keyword(anchored, "[1, 1]") == "const"


def test_numbers_that_a_double_holds_are_written_exactly():
    generator = random.Random(0)
    floats = [generator.random() * 10**exponent for exponent in range(-10, 15)]
    numbers = json.dumps([2**53, 2**62, -0.1, 1e-7, 1e30, *floats])
    [answer] = random_answers(f'{{"const": {numbers}}}', 1)
    assert json.loads(answer, parse_float=Decimal) == json.loads(numbers, parse_float=Decimal)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"const": 2**53 + 1}, "9007199254740993 in the JSON schema's `const`"),
        ({"enum": [1, {"a": [2**64 + 1]}]}, "18446744073709551617 in the JSON schema's `enum`"),
        ('{"const": 0.1234567890123456789}', "0.1234567890123456789"),
        ('{"const": 1e999}', "`const`"),
        ({"multipleOf": 2**53 + 1}, "`multipleOf`"),
        ({"minimum": 2**60 + 1, "maximum": 2**60 + 2}, "`minimum` of 1152921504606846977"),
        ({"maximum": -(10**30)}, "`maximum`"),
        ({"minimum": float("nan")}, "`minimum` cannot be NaN"),
        ({"maxItems": 1.5}, "`maxItems` cannot be 1.5"),
        ({"required": "a"}, "`required` cannot be a"),
        ({"anyOf": [3]}, "3 where a schema belongs"),
        ({"items": {"if": True}}, "`if`"),
        ({"format": "postcode"}, "`postcode`"),
        ({"$ref": "#/$defs/gone"}, "'#/$defs/gone' names nothing"),
        ({"$ref": "https://json-schema.org/draft/2020-12/schema"}, "nothing is fetched"),
        ({"$id": 3}, "not valid"),
        ({"anyOf": [{"format": "uri"}] * 10_000}, "grows past"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(schema, cause):
    with pytest.raises(InvalidRequest) as raised:
        spec_of(schema)
    assert cause in str(raised.value)


def test_a_reference_to_a_file_is_not_read(tmp_path):
    (tmp_path / "schema.json").write_text('{"const": 1}')
    with pytest.raises(InvalidRequest, match="nothing is fetched"):
        spec_of({"$ref": (tmp_path / "schema.json").as_uri()})


@pytest.mark.parametrize(
    ("schema", "good", "bad", "keyword"),
    [
        ({"uniqueItems": True}, '[1, true, [1], "1"]', '[{"a": 1}, {"a": 1.0}]', "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 0}]}, "0.5", "1.0", "oneOf"),
        ({"oneOf": [{"format": "ipv4"}, {"format": "ipv6"}]}, '"::1"', '"a"', "oneOf"),
        ({"format": "ipv4network"}, '"10.0.0.0/8"', '"10.0.0.1/8"', "format"),
        ({"format": "regex"}, '"(a)"', '"(a"', "format"),
        ({"minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}', "minProperties"),
        ({"propertyNames": {"pattern": "^a"}}, '{"a\\u007f\\n": 1}', '{"b": 1}', "pattern"),
        ({"pattern": "^(a+)+$"}, '"aa"', f'"{"a" * 100}b"', "pattern"),
        ({"maximum": 1e30}, "1e30", "1e99999999999999999999", "maximum"),
        ({"multipleOf": 0.1}, "1" * 5000 + ".3", "0.30000000000000004", "multipleOf"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_the_check_of_a_whole_answer(schema, good, bad, keyword):
    assert broken_keyword(schema, good) is None
    assert broken_keyword(schema, bad) == keyword


def chain(length, link, last=True):
    """Definitions that each lead to the next."""
    definitions = {str(at): link({"$ref": f"#/$defs/{at + 1}"}) for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): last}}


def test_the_check_does_not_double_with_each_union():
    schema = chain(50, lambda then: {"anyOf": [then, dict(then)]}, last={"uniqueItems": True})
    assert broken_keyword(schema, "[1, 1]") == "anyOf"


def test_the_check_has_a_budget():
    numbers = json.dumps(list(range(5000)))
    with pytest.raises(InvalidRequest, match="--max-format-seconds"):
        broken_keyword({"items": {"minimum": 0}}, numbers, Limits(max_format_seconds=1e-6))


def test_a_schema_that_would_end_the_process_is_refused():
    with pytest.raises(InvalidRequest, match="nest too deeply"):
        spec_of(chain(2000, lambda then: {"type": "array", "items": then}))


def test_a_schema_that_doubles_with_each_reference_is_refused():
    def link(then):
        inlined = then | {"type": "object"}
        return {"type": "object", "properties": {"a": inlined, "b": inlined}}

    with pytest.raises(InvalidRequest, match="--max-format-seconds"):
        spec_of(chain(40, link), Limits(max_format_seconds=0.5))

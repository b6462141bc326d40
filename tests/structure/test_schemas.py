import json

import jsonschema
import pytest

from gateway.errors import GatewayError
from tests.support.grammars import accepts, for_schema, ramble

INT, TEXT = {"type": "integer"}, {"type": "string"}
DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
AB = {"type": "object", "properties": {"a": INT, "b": INT}}
KINDS = {"type": "object", "properties": {"k": {"enum": ["x", "y"]}, "a": INT}, "required": ["k"]}
NODE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#/$defs/N"}, {"type": "null"}]}},
}

# A schema, values that must stay possible, and values that must not.
CASES = {
    "defs-in-any-order": (
        {
            "$ref": "#/$defs/A",
            "$defs": {"B": INT, "A": {"items": {"$ref": "#/$defs/B"}, "type": "array"}},
        },
        [[1, 2]],
        [["a"]],
    ),
    "recursion-and-null": (
        {"$defs": {"N": NODE}, "$ref": "#/$defs/N"},
        [{"next": {"next": None}}],
        [{"next": 1}],
    ),
    "root-recursion": (
        {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
        [[[], [[]]]],
        [[1]],
    ),
    "empty-properties": (
        {"type": "object", "properties": {}, "additionalProperties": False},
        [{}],
        [{"a": 1}],
    ),
    "large-max-length": (TEXT | {"maxLength": 10**6, "minLength": 2}, ["ab" * 500], ["a"]),
    "unanchored-pattern": (TEXT | {"pattern": "[0-9]"}, ["a1b"], ["ab"]),
    "64-bit-bounds": (INT | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-5, 2**53], [2**63]),
    "unknown-format": (TEXT | {"format": "colour", "x-note": 1}, ["red"], [1]),
    "known-format": (TEXT | {"format": "date"}, ["2026-01-31"], ["soon"]),
    "keywords-as-names": (
        {"type": "object", "properties": {"not": INT, "$ref": {"const": {"$ref": "x"}}}},
        [{"not": 1, "$ref": {"$ref": "x"}}],
        [{"not": "a"}],
    ),
    "draft-4-bounds": (DRAFT4 | INT | {"minimum": 0, "exclusiveMinimum": True}, [1], [0]),
    "draft-4-tuple": (
        DRAFT4 | {"type": "array", "items": [INT, TEXT], "additionalItems": False},
        [[1, "a"]],
        [["a"], [1, "a", 1]],
    ),
    "draft-4-ids": (
        DRAFT4
        | {"id": "http://example.com/s#", "definitions": {"a b": INT | {"id": "#n"}}}
        | {
            "type": "array",
            "items": [{"$ref": "#n"}, {"$ref": "s#/definitions/a%20b"}],
            "additionalItems": False,
        },
        [[1, 2]],
        [[1, "a"]],
    ),
    "one-of-required": (
        AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "one-of-tagged": (
        {
            "oneOf": [
                {"type": "object", "properties": {"k": {"const": k}}, "required": ["k"]}
                for k in "xy"
            ]
        },
        [{"k": "x"}, {"k": "y"}],
        [{"k": "z"}],
    ),
    "one-of-overlapping-enums": ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, [1, 3], [2]),
    "dependencies": (
        DRAFT4 | AB | {"dependencies": {"a": ["b"]}},
        [{}, {"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "not": (AB | {"not": {"required": ["a", "b"]}}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
    "if": (
        KINDS | {"if": {"properties": {"k": {"const": "x"}}}, "then": {"required": ["a"]}},
        [{"k": "x", "a": 1}, {"k": "y"}],
        [{"k": "x"}],
    ),
    "all-of": (
        {"allOf": [{"type": "object", "properties": {k: INT}, "required": [k]} for k in "ab"]},
        [{"a": 1, "b": 2}],
        [{"a": 1}],
    ),
    "map": ({"type": "object", "additionalProperties": INT}, [{"any": 1}], [{"any": "a"}]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_schema_is_enforced_in_full(name):
    schema, possible, impossible = CASES[name]
    grammar, unenforced = for_schema(schema)
    assert not unenforced
    assert [accepts(grammar, json.dumps(each)) for each in possible] == [True] * len(possible)
    assert not any(accepts(grammar, json.dumps(each)) for each in impossible)
    replies = [reply for seed in range(12) if (reply := ramble(grammar, seed))]
    assert replies
    for reply in replies:
        jsonschema.validate(json.loads(reply), schema)


def test_json_is_on_one_line_with_ordinary_spacing_whatever_the_schema_says():
    grammar, _ = for_schema(AB | {"x-guidance": {"whitespace_flexible": True}})
    texts = ['{"a": 1, "b": 2}', '{"a":1}', '{\n"a": 1}', '{"a": 1} ', '{"a": 1, "c": 1}']
    assert [accepts(grammar, text) for text in texts] == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "items": INT, "uniqueItems": True}, "uniqueItems"),
        (TEXT | {"pattern": "^(?!a)"}, "pattern"),
        (TEXT | {"not": {"const": "a"}}, "not"),
        ({"oneOf": [INT | {"multipleOf": 2}, INT | {"multipleOf": 3}]}, "oneOf"),
        (AB | {"minProperties": 2, "maxProperties": 3}, "minProperties"),
    ],
)
def test_what_cannot_be_enforced_is_named_and_the_rest_is(schema, keyword):
    grammar, unenforced = for_schema(schema)
    assert keyword in unenforced
    assert not accepts(grammar, "null")


def nested(depth):
    return {"items": nested(depth - 1)} if depth else INT


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (nested(70), "64 levels"),
        ({"description": "x" * 2**20}, "characters"),
        ({"$ref": "https://example.com/schema.json"}, "not fetched"),
        ({"properties": {"a": "string"}}, "must be an object"),
        ({"properties": ["a"]}, "`properties` must be an object"),
        ({"oneOf": [{"enum": list(range(n, 100_000, 100))} for n in range(100)]}, "intricate"),
        ({"patternProperties": {f"^k{n}_[a-z]+$": INT for n in range(3000)}}, "most is 64"),
        ({"required": [f"k{n}" for n in range(5001)]}, "most is 5000"),
        ({"$id": "x" * 3000}, "2048 characters"),
        (
            {"oneOf": [{"type": "string", "not": {"const": "x" * 2**19}}, *[TEXT] * 40]},
            "grammar of over",
        ),
    ],
    ids=range(10),
)
def test_a_bad_schema_is_refused_with_its_cause(schema, cause):
    with pytest.raises(GatewayError, match=cause):
        for_schema(schema)

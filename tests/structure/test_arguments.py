"""A tool's arguments: in any order, and under schemas that have flaws."""

import json
from itertools import permutations, product

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.constraints.builder import GrammarBuilder, literal
from gateway.constraints.flaws import legible
from gateway.errors import GatewayError
from tests.structure.test_schemas import CASES, INT, TEXT
from tests.support.grammars import accepts, compiled, for_schema, ramble


def for_tool(parameters, strict=False):
    builder = GrammarBuilder()
    constraint = builder.build(builder.json(builder.read_parameters(parameters, "t", strict)), "t")
    return compiled(constraint.source), constraint.unenforced


def allows(grammar, value):
    return accepts(grammar, json.dumps(value))


def members(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def any_order(required, optional, separator, other=""):
    builder = GrammarBuilder()
    lists = [list(map(literal, each)) for each in (required, optional)]
    rule = builder.any_order(*lists, literal(separator), literal(other))
    return compiled(builder.build(f'/[{{<]/ {rule} "}}"', "t").source)


@pytest.mark.parametrize("separator", [",", ""])
@pytest.mark.parametrize(
    ("required", "optional", "other"),
    [
        ("ab", "cx", ""),
        ("", "ab", ""),
        ("ab", "", ""),
        ("a", "b", "x"),
        ("", "", "x"),
        ("", "", ""),
    ],
)
def test_members_come_once_each_in_any_order(required, optional, other, separator):
    grammar = any_order(required, optional, separator, other)
    for written in (each for count in range(5) for each in product("abcx", repeat=count)):
        fits = set(required) <= set(written) <= set(required + optional + other)
        fits &= all(written.count(member) < 2 for member in required + optional)
        assert accepts(grammar, f"{{{separator.join(written)}}}") == fits


@pytest.mark.parametrize(("needed", "spare"), [(64, 0), (64, 2), (100, 3), (3, 100)])
def test_past_64_members_the_required_ones_are_still_enforced(needed, spare):
    required, optional = [f"r{n};" for n in range(needed)], [f"o{n};" for n in range(spare)]
    grammar = any_order(required, optional, ",")
    written = [*reversed(optional), *reversed(required[:50]), *required[50:]]
    texts = [written, written[:-1], [*written, required[-1]]]
    assert [accepts(grammar, f"{{{','.join(each)}}}") for each in texts] == [True, False, False]


PAGE = members(["path"], path=TEXT, offset=INT, limit=INT)
PLACES = {
    "itself": (PAGE, lambda page: page),
    "nested": (members(page=PAGE), lambda page: {"page": page}),
    "items": (
        members(pages={"type": "array", "items": PAGE, "maxItems": 2}),
        lambda page: {"pages": [page, page]},
    ),
    "map": (members(by={"additionalProperties": PAGE}), lambda page: {"by": {"x": page}}),
    "nullable-reference": (
        members(page={"anyOf": [{"$ref": "#/$defs/P"}, {"type": "null"}]}) | {"$defs": {"P": PAGE}},
        lambda page: {"page": page},
    ),
    "recursive": (
        members(page=PAGE, next={"$ref": "#"}),
        lambda page: {"next": {"next": {}, "page": page}},
    ),
    "all-of": ({"allOf": [members(["path"], path=TEXT), members(offset=INT, limit=INT)]}, dict),
    "one-required": (PAGE | {"anyOf": [{"required": ["offset"]}, {"required": ["limit"]}]}, dict),
}


@pytest.mark.parametrize("place", PLACES)
def test_keys_come_in_any_order_wherever_an_object_is(place):
    schema, put = PLACES[place]
    grammar, unenforced = for_tool(schema, strict=True)
    assert not unenforced
    for pairs in permutations({"path": "a", "offset": 1, "limit": 2}.items()):
        assert allows(grammar, put(dict(pairs)))
    assert not allows(grammar, put({"limit": 2, "offset": 1}))
    assert not allows(grammar, put({"limit": "2", "path": "a"}))
    twice = json.dumps(put({"limit": 2, "path": "a", "again": 3})).replace("again", "limit")
    assert not accepts(grammar, twice)


def test_a_listed_key_cannot_pass_for_an_unlisted_one():
    grammar, _ = for_tool(members(a=INT) | {"additionalProperties": TEXT})
    texts = ['{"b": "x", "a": 1, "c": "y"}', '{"a": "x"}', '{"\\u0061": "x"}']
    assert [accepts(grammar, text) for text in texts] == [True, False, False]


def test_an_answer_keeps_the_order_of_its_schema():
    grammar, _ = for_schema(PAGE)
    assert allows(grammar, {"path": "a", "limit": 1})
    assert not allows(grammar, {"limit": 1, "path": "a"})


@pytest.mark.parametrize("name", CASES)
def test_an_argument_is_held_to_its_schema_as_an_answer_is(name):
    schema, possible, impossible = CASES[name]
    builder = GrammarBuilder()
    rule = builder.json(builder.read_schema(schema, "t", strict=True))
    grammar = compiled(builder.build(rule, "t").source)
    assert all(allows(grammar, each) for each in possible)
    assert not any(allows(grammar, each) for each in impossible)
    for reply in filter(None, (ramble(grammar, seed, 300) for seed in range(4))):
        jsonschema.validate(json.loads(reply), schema)


def test_a_circle_of_references_that_compiles_only_from_the_root_is_no_flaw():
    child = {"type": "object", "allOf": [{"$ref": "#/$defs/Child"}]}
    definitions = {"Parent": members(child=child), "Child": members(up={"$ref": "#/$defs/Parent"})}
    definitions["Child"]["properties"]["up"] = {"allOf": [{"$ref": "#/$defs/Parent"}]}
    schema = {"allOf": [members(top={"$ref": "#/$defs/Top"}), True], "$defs": definitions}
    definitions["Top"] = {"allOf": [{"$ref": "#/$defs/Parent"}, True]}
    grammar, _ = for_tool(schema, strict=True)
    assert [allows(grammar, {"top": {"child": each}}) for each in ({}, 1)] == [True, False]


MALFORMED = [
    ({"enum": None}, "enum"),
    ({"type": "string", "enum": []}, "enum"),
    ({"type": "str"}, "type"),
    ({"type": ["string", None]}, "type"),
    ({"type": "string", "maxLength": "9"}, "maxLength"),
    ({"type": "string", "pattern": "(a"}, "pattern"),
    ({"multipleOf": 0}, "multipleOf"),
    ({"required": None}, "required"),
    ({"properties": None}, "properties"),
    ({"anyOf": []}, "anyOf"),
    ({"$ref": "#/$defs/Gone"}, "$ref"),
    ({"$ref": "#/required"}, "$ref"),
    ("string", "properties"),
]
CONTRADICTORY = [
    ({"type": "string", "enum": [1, 2]}, "enum"),
    ({"type": "string", "minLength": 1, "maxLength": 0}, "maxLength"),
    ({"type": "string", "allOf": [INT]}, "allOf"),
    ({"$ref": "#/properties/x"}, "$ref"),
]


@pytest.mark.parametrize("required", [["n"], ["n", "x"]])
@pytest.mark.parametrize(("flawed", "keyword"), MALFORMED + CONTRADICTORY, ids=str)
def test_a_flaw_is_named_and_the_rest_is_enforced(flawed, keyword, required):
    schema = members(required, n=INT, x=flawed)
    grammar, unenforced = for_tool(schema)
    assert unenforced == {keyword}
    values = [{"x": "a", "n": 1}, {"x": "a", "n": "1"}, {"x": "a"}]
    assert [allows(grammar, each) for each in values] == [True, False, False]
    with pytest.raises(GatewayError, match=f"`{keyword}`".replace("$", r"\$")):
        for_tool(schema, strict=True)


@pytest.mark.parametrize(("flawed", "keyword"), MALFORMED, ids=str)
def test_a_flaw_in_an_answers_schema_is_refused(flawed, keyword):
    with pytest.raises(GatewayError, match=f"`{keyword}`".replace("$", r"\$")):
        for_schema(members(x=flawed))


def test_only_the_impossible_one_of_the_required_keys_is_let_go():
    grammar, unenforced = for_tool(members(["n", "gone"], n=INT) | {"additionalProperties": False})
    assert (unenforced, allows(grammar, {"n": 1}), allows(grammar, {})) == ({"required"}, 1, 0)


def test_a_template_gets_no_null_to_loop_over_and_keeps_what_tells_the_model_something():
    schema = {"required": None, "properties": {"a": {"type": "str", "enum": None}, "b": "A name"}}
    assert legible(schema) == {"properties": {"a": {"type": "str"}, "b": {"description": "A name"}}}


KEYWORDS = [
    *("type", "enum", "const", "required", "properties", "patternProperties", "pattern", "format"),
    *("additionalProperties", "items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    *("minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "multipleOf", "$ref"),
    *("minProperties", "maxProperties", "allOf", "anyOf", "oneOf", "not", "if", "then", "$id"),
    *("dependencies", "uniqueItems", "extends", "a"),
]
ODD_VALUES = st.sampled_from(
    [
        *(None, True, False, 0, 1, 3, -1, 0.5, 10**30, 1e300, "", "a", "(", "#", "#/properties/a"),
        *("object", "array", "string", "integer", [], {}, ["a"], [None], [False], INT, PAGE),
    ]
)
ODD_SCHEMAS = st.recursive(
    ODD_VALUES,
    lambda inner: (
        st.dictionaries(st.sampled_from(KEYWORDS), inner, min_size=1, max_size=4)
        | st.lists(inner, min_size=1, max_size=2)
    ),
    max_leaves=10,
)


@settings(max_examples=80)
@given(odd=ODD_SCHEMAS, is_required=st.booleans())
def test_no_schema_fails_a_lenient_tool_or_fails_anything_else_in_pythons_words(odd, is_required):
    for schema in (odd, members(["a"] * is_required, a=odd)):
        grammar, unenforced = for_tool(schema)
        if reply := ramble(grammar, 0, 100):
            assert isinstance(json.loads(reply), dict)
        json.dumps(legible(schema if isinstance(schema, dict) else {}))
        try:
            for_tool(schema, strict=True)
        except GatewayError:
            assert unenforced
        else:
            assert not unenforced


@pytest.mark.parametrize(("cases", "keys"), [(28, 20), (50, 20), (200, 2), (200, 5)])
def test_a_wide_union_can_be_written(cases, keys):
    fields = {f"f{number}": TEXT for number in range(keys)}
    union = [members(["type"], type={"const": number}, **fields) for number in range(cases)]
    assert allows(for_tool(members(op={"anyOf": union}))[0], {"op": {"type": 3, "f0": "x"}})

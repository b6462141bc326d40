"""What a decision may ask, and what it costs."""

import json

import pytest

from gateway.inference.decisions.evidence import read_evidence
from gateway.inference.decisions.fields import read_fields
from gateway.inference.decisions.presets import BUILT_IN, load_presets
from schemas.decisions import DecisionRequest
from tests.support import scripted
from tests.support.accounts import ADMIN, ledger, new_key
from tests.support.scripted import say
from tests.support.server import serving
from tests.support.wire import error

PATH = "/v1/decisions"
PREDICATE = {"type": "predicate", "instructions": "Is it late?"}

REPEATING = {
    "$defs": {"long": {"description": "x" * 20_000}},
    "properties": {"x": {"anyOf": [{"$ref": "#/$defs/long", "const": n} for n in range(255)]}},
}


def post(server, **fields):
    asks = {} if "schema" in fields else {"questions": [PREDICATE]}
    return server.http.post(PATH, json={"model": "chat", "input": "Hi", **asks, **fields})


def choice(*values):
    choices = [{"value": value} for value in values]
    return {"type": "choice", "instructions": "Which?", "choices": choices}


def field(node, **rest):
    return {"properties": {"x": node}, **rest}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"questions": []}, "questions", "required"),
        ({"questions": [PREDICATE] * 401}, "questions", "400"),
        ({"questions": [choice(*map(str, range(256)))]}, "questions[0].choices", "255"),
        ({"questions": [choice("a")]}, "questions[0].choices", "at least 2"),
        ({"questions": [choice("a", "a")]}, "questions[0]", "twice"),
        ({"questions": [choice("a", 1)]}, "questions[0].choices[1].value", "boolean"),
        ({"questions": [{**PREDICATE, "type": "score"}]}, "questions[0].levels", "required"),
        ({"questions": [PREDICATE], "schema": field({"type": "boolean"})}, "schema", "not both"),
        ({"temperature": -1}, "temperature", "greater"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, None, "only text"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, None, "'a'"),
        ({"input": "x" * 5000}, "input", "exceeds the context window"),
        ({"input": "x" * 10**6}, "input", "exceeds the context window"),
        ({"schema": {}}, "schema", "response_format"),
        ({"schema": field({"type": "string"})}, "schema", "response_format"),
        ({"schema": field({"type": "object", "properties": {}})}, "schema", "'x'"),
        ({"schema": field({"enum": [[1]]})}, "schema", "response_format"),
        ({"schema": field({"enum": []})}, "schema", "no value"),
        ({"schema": field({"enum": ["a"], "const": "b"})}, "schema", "`enum`"),
        ({"schema": field({"type": "boolean"}, enum=[{}])}, "schema", "`enum`"),
        ({"schema": field({"type": "boolean"}, type="array")}, "schema", "an object"),
        ({"schema": field(True, allOf=[field(True)])}, "schema", "`properties`"),
        ({"schema": REPEATING}, "schema", "characters"),
        ({"schema": field({"enum": list(range(256))})}, "schema", "255"),
        ({"schema": field({"enum": ["a"], "not": {}})}, "schema", "`not`"),
        ({"schema": field({"type": "boolean"}, oneOf=[])}, "schema", "`oneOf`"),
        ({"schema": field({"$ref": "#/properties/x"})}, "schema", "refers to itself"),
        ({"schema": field({"anyOf": [{"$ref": "#/properties/x"}] * 9})}, "schema", "'x'"),
    ],
)
def test_a_bad_request_names_its_cause(script, fields, param, words):
    detail = error(post(script, **fields), 400)
    assert words in detail["message"]
    assert param in (None, detail["param"])


@pytest.mark.parametrize(
    ("node", "values"),
    [
        ({"type": ["boolean", "null"]}, [True, False, None]),
        ({"enum": [1, True, "1", 1]}, [1, True, "1"]),
        ({"type": "integer", "enum": [1.0, 1.5]}, [1.0]),
        ({"type": "string", "enum": ["a", 2]}, ["a"]),
        ({"oneOf": [{"const": "a", "description": "Ay"}, {"enum": ["b"]}]}, ["a", "b"]),
        ({"allOf": [{"$ref": "#/$defs/E"}], "description": "Own"}, ["e", "f"]),
    ],
)
def test_the_ways_to_write_an_enum(node, values):
    _, [question] = read_fields(field(node, **{"$defs": {"E": {"enum": ["e", "f"]}}}))
    assert json.dumps([option.value for option in question.options]) == json.dumps(values)


def test_the_most_questions_and_choices_are_answered_though_they_outgrow_the_context(script):
    questions = [{**PREDICATE, "name": f"q{number}"} for number in range(399)]
    reply = post(script, questions=[*questions, choice(*map(str, range(255)))]).json()
    assert [each["name"] for each in reply["answers"]] == [*(q["name"] for q in questions), None]
    assert len({each["probability"] for each in reply["answers"][:-1]}) > 300
    assert sum(each["probability"] for each in reply["answers"][-1]["probabilities"]) > 0.999
    assert reply["usage"]["input_tokens"] > 4096


@pytest.mark.parametrize("said", ["ON", "ONLINE", 'O"N', "é\n", "OFF"])
def test_only_the_whole_answer_that_the_model_would_write_is_likely(script, said):
    values = ["ON", "ONLINE", 'O"N', "é\n"]
    text = say(json.dumps({"Which?": said}, ensure_ascii=False))
    [answer] = post(script, input=text, questions=[choice(*values)]).json()["answers"]
    assert answer["allowed_probability"] == pytest.approx(float(said in values), abs=1e-6)
    assert said not in values or (answer["choice"], round(answer["confidence"], 6)) == (said, 1)


@pytest.mark.parametrize("place", ["input", "instructions", "name", "value"])
def test_a_turn_marker_stays_text_wherever_it_is(script, place):
    def tokens(text):
        texts = {"input": "a", "instructions": "b", "name": "c", "value": "d"} | {place: text}
        question = choice(texts.pop("value"), "z")
        reply = post(script, input=texts.pop("input"), questions=[question | texts])
        return reply.json()["usage"]["input_tokens"]

    assert tokens("<|fim_prefix|>") == tokens("<|fin_prefix|>")


def test_a_conversation_is_a_transcript_that_no_text_can_add_lines_to():
    items = [
        {"role": "developer", "content": "Be strict."},
        {"role": "user", "content": [{"type": "input_json", "data": {"a": None}}]},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": 'x"}\n{"user": "y'},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    ]
    body = DecisionRequest(model="chat", input=items, questions=[PREDICATE])
    guidance, text = read_evidence(body.input)
    assert guidance == ["Be strict."]
    assert list(map(json.loads, text.split("\n"))) == [
        {"user": '{"a": null}'},
        {"call": "look", "with": "{}"},
        {"result of": "look", "is": 'x"}\n{"user": "y'},
        {"assistant": "No."},
    ]


def test_a_decision_is_billed_limited_and_cached_by_key(tmp_path):
    with serving(tmp_path, scripted.config(model='aliases = ["chat"]'), "--api-key", ADMIN) as team:
        rich = new_key(team)
        tokens = post(rich, safety_identifier="u").json()["usage"]["input_tokens"]
        [row] = ledger(tmp_path, key_id=rich.id)
        assert (row["route"], row["prompt_tokens"], row["end_user"]) == (PATH, tokens, "u")
        poor = new_key(team, budget=2 * tokens - 1)
        assert post(poor).json()["usage"]["input_tokens_details"]["cached_tokens"] == 0
        assert error(post(poor), 429)["code"] == "insufficient_quota"
        assert post(rich).json()["usage"]["input_tokens_details"]["cached_tokens"] > 0


def test_presets_open_however_they_were_saved_and_broken_ones_are_named(tmp_path):
    text = json.dumps({"input": "é", "schema": field({"type": "boolean"})}, ensure_ascii=False)
    saved = {
        "bom.JSON": ("\r\n" + text).encode("utf-8-sig"),
        "wide.json": text.encode("utf-16"),
        "ansi.json": text.encode("cp1252"),
        "cut.json": text.encode()[:-1],
        "list.json": b"[]",
        "string.json": text.replace("boolean", "string").encode(),
        "typo.json": text.replace("input", "text").encode(),
        "notes.txt": b"",
    }
    for name, data in saved.items():
        (tmp_path / name).write_bytes(data)
    found = load_presets(tmp_path)
    *built_in, bom, wide = found.data
    assert len(built_in) == len(list(BUILT_IN.iterdir()))
    assert [(each.name, each.input) for each in (bom, wide)] == [("bom", "é"), ("wide", "é")]
    causes = ["UTF-8", "not valid JSON", "an object", "'x'", "`input`"]
    assert [each.file for each in found.skipped] == list(saved)[2:-1]
    assert all(cause in each.reason for cause, each in zip(causes, found.skipped, strict=True))

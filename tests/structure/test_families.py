"""Each family's grammar and parser, against each other, on a vocabulary with its control tokens."""

from hashlib import sha256
from typing import get_args

import jsonschema
import pytest

from gateway.chat.conversation import ToolChoice
from gateway.chat.formats.registry import NATIVE_FORMATS
from gateway.chat.syntax.pieces import spell
from gateway.constraints.answer import OutputFormat
from gateway.errors import GatewayError
from gateway.settings import ModelSettings
from tests.support.replies import family, parse

NODE = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "next": {"$ref": "#/$defs/Node"}},
    "required": ["id"],
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "unit": {"$ref": "#/$defs/Unit"},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 0}, "maxItems": 3},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "size": {"type": ["integer", "string"]},
        "is:wet": {"type": "boolean"},
        "path": {"$ref": "#/$defs/Node"},
        "extra": {"type": "object"},
    },
    "required": ["city"],
    "$defs": {"Unit": {"type": "string", "enum": ["c", "cf"]}, "Node": NODE},
}
LIMITED = PARAMETERS | {
    "properties": PARAMETERS["properties"]
    | {
        "city": {"type": "string", "minLength": 2, "maxLength": 9},
        "code": {"type": "string", "pattern": "^[ab]{2}$"},
        "size": {"anyOf": [{"type": "integer", "minimum": 5}, {"type": "string"}]},
        "pair": {"type": "array", "prefixItems": [{"const": 1}, {"const": "a"}], "items": False},
    }
}
WEATHER = (
    "get",
    {
        "path": {"next": {"id": 2}, "id": 1},
        "note": None,
        "days": [1, 2],
        "city": ' Zürich "}{" \'\\ 🌧\n</tool_call> a<b\n',
        "is:wet": True,
        "size": 3,
        "extra": {"a b": ["c", {"d": 1.5}]},
        "unit": "c",
    },
)
TIME = ("get_time", {})
ANSWER = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}

# One of each kind is in the quick tests.
QUICK = ("hermes", "qwen_xml", "harmony", "gemma4", "llama3", "lfm2")
each_family = pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.heavy) for n in NATIVE_FORMATS]
)


def tools(parameters=PARAMETERS, strict=False):
    get = {"name": "get", "parameters": parameters, "strict": strict}
    return [{"function": get}, {"function": {"name": "get_time"}}]


def thought(model):
    """It ends as the engine ends one, which leads into the text."""
    style = model.reply.thinking
    return f"{style.opener}\nUse {{ and <b>.\n{style.closer}{style.gap}"


def leaving(form):
    """From the text to calls."""
    return spell((form.text_closer, form.separator))


@each_family
def test_a_thought_text_and_calls_are_accepted_and_read_however_they_are_split(name):
    model, form = family(name), NATIVE_FORMATS[name]
    plan, calls = model.plan(tools()), [WEATHER] if form.between is None else [TIME, WEATHER, TIME]
    said, reasoning = "It is <sunny> [today] {", "Use { and <b>."
    cases = {
        form.spell(calls): ("", "", calls),
        thought(model) + leaving(form) + form.spell([TIME]): (reasoning, "", [TIME]),
        spell(form.text_opener) + said: ("", said, []),
        f"{thought(model)}{said} <": (reasoning, f"{said} <", []),
    }
    if form.bare_call is None:
        cases[thought(model) + said + leaving(form) + form.spell([TIME])] = (
            reasoning,
            said,
            [TIME],
        )
    for text, parts in cases.items():
        assert model.refusal(plan, text) is None, text
        reply = model.read(plan, text)
        assert (reply.parts, reply.finish) == (parts, "tool_calls" if parts[2] else "stop")


@each_family
def test_what_was_not_allowed_cannot_be_written(name):
    model, form = family(name), NATIVE_FORMATS[name]

    def allowed(choice, *replies):
        plan = model.plan(tools(), tool_choice=choice)
        texts = [form.spell(each) if each else f"{spell(form.text_opener)}No." for each in replies]
        return [model.refusal(plan, text) is None for text in texts]

    get, wrong = ("get", {"city": "x"}), ("get", {"city": "x", "unit": "k"})
    unlisted, missing = ("get_time", {"a": "b"}), ("get", {"unit": "c"})
    assert not any(allowed(ToolChoice("required"), [], [("rm", {})]))
    assert not any(allowed(ToolChoice(), [wrong], [unlisted], [missing]))
    assert allowed(ToolChoice(parallel=False), [TIME], [TIME, TIME]) == [True, False]
    assert allowed(ToolChoice("none"), [], [TIME]) == [True, False]
    assert allowed(ToolChoice("named", ["get"]), [], [TIME], [get]) == [False, False, True]


@each_family
def test_with_a_schema_too_the_reply_is_a_call_or_an_answer(name):
    model, form = family(name), NATIVE_FORMATS[name]
    plan = model.plan(tools(), output=OutputFormat("json", ANSWER, "response_format"))
    call, answer = ("get", {"city": "x"}), '{"name": "get <tool_call>"}'
    for text, parts in {
        form.spell([call]): ("", [call]),
        thought(model) + answer: (answer, []),
    }.items():
        assert model.refusal(plan, text) is None
        assert model.read(plan, text).parts[1:] == parts
    assert model.refusal(plan, f"{thought(model)}No.")
    assert model.refusal(plan, " " * 100 + form.spell([call]))


@each_family
def test_a_reply_that_is_cut_anywhere_has_no_whole_call_that_was_not_written(name):
    model, form = family(name), NATIVE_FORMATS[name]
    plan, call = model.plan(tools()), ("get", {"city": "Bern", "days": [12]})
    tokens = list(map(model.tokenizer.piece, model.tokenizer.encode(form.spell([call]))))
    [(_, whole)] = parse(plan.shape, tokens).spelled
    for count in range(len(tokens)):
        reply = parse(plan.shape, [b"".join(tokens[:count])])
        assert not any(marker in reply.content for marker in model.reply.markers), reply
        assert all(whole.startswith(text) for _, text in reply.spelled), reply
        assert reply.finish == "stop" or reply.calls == [call]


@pytest.mark.heavy
@each_family
@pytest.mark.parametrize("strict", [False, True])
def test_whatever_the_grammar_allows_reads_as_valid_calls(name, strict):
    model, form = family(name), NATIVE_FORMATS[name]
    # Only a strict tool's nested values are enforced in MiniMax M3's notation.
    schema = LIMITED if strict else ANSWER if name == "minimax_m3" else PARAMETERS
    written = form.spell([("get", WEATHER[1] | {"name": "a", "code": "ab", "pair": [1, "a"]})])
    fragments = [written[at : at + 40] for at in range(len(written))] + form.fixed_text.split("\n")
    fragments += [thought(model), form.spell([TIME]), "\n", " ", *"{}[](),:\"'1a", "null", "True"]
    fragments += [written[-at:] for at in range(1, 90)]
    called = set()
    for choice in (ToolChoice("required"), ToolChoice()):
        plan = model.plan(tools(schema, strict), tool_choice=choice)
        for text in filter(None, (model.ramble(plan, seed, fragments) for seed in range(12))):
            reply = model.read(plan, text)
            assert reply.finish == "tool_calls" or (choice.mode, reply.spelled) == ("auto", []), (
                text
            )
            for tool, arguments in reply.calls:
                called.add(tool)
                jsonschema.validate(arguments, schema if tool == "get" else {"const": {}})
    assert "get" in called


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name":"get","arguments":{"days":[1,2],"city":"x"}}</tool_call>'),
        ("llama3", '{\n  "name": "get",\n  "arguments": {\n    "city": "x", "days": [ 1, 2 ]\n}}'),
        ("lfm2", "<|tool_call_start|>[get(days=[1,2],city='\\x78')]<|tool_call_end|>"),
        (
            "qwen_xml",
            "<function=get><parameter=days>[1,2]</parameter>\n\n<parameter=city>x</parameter>"
            "</function></tool_call>\n",
        ),
        (
            "qwen_xml",
            "<think>So\n<tool_call>\n<function=get>\n<parameter=city>\nx\n</parameter>\n"
            "<parameter=days>\n[1, 2]\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_a_model_may_write_a_call_in_its_own_way(name, text):
    model, plan = family(name), family(name).plan(tools())
    assert model.refusal(plan, text) is None
    assert model.read(plan, text).parts[1:] == ("", [("get", {"city": "x", "days": [1, 2]})])


@pytest.mark.parametrize("text", ['{"a": 1} is a dict', '{"name": "get", "age": 3}', "[get] it"])
@pytest.mark.parametrize("name", ["llama3", "llama4"])
def test_an_answer_may_begin_as_a_bare_call_does(name, text):
    model, plan = family(name), family(name).plan(tools())
    assert (model.refusal(plan, text), model.read(plan, text).parts) == (None, ("", text, []))


@pytest.mark.parametrize("name", ["qwen_xml", "gemma4", "lfm2"])
def test_a_pattern_holds_a_bare_string_only_if_the_tool_is_strict(name):
    model, form = family(name), NATIVE_FORMATS[name]
    loose, strict = (model.plan(tools(LIMITED, strict)) for strict in (False, True))
    text = form.spell([("get", {"city": "Zug", "code": "zz"})])
    assert (model.refusal(loose, text), "pattern" in loose.constraint.unenforced) == (None, True)
    assert model.refusal(strict, text)
    assert not strict.constraint.unenforced


def test_a_call_may_end_a_thought_only_where_there_are_tools():
    ends = [family("qwen_xml").plan(each).shape.thought_ends for each in (tools(), [])]
    assert ends == [("</think>", "<tool_call>"), ("</think>",)]


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "muse", "lfm2"])
def test_a_reply_may_have_hundreds_of_calls(name):
    model, calls = family(name), [("get", {"city": "x"})] * 300
    plan, text = model.plan(tools()), NATIVE_FORMATS[name].spell(calls)
    grammar, tokens = model.compile(plan), model.tokenizer.encode(text)
    matcher = grammar.matcher.deep_copy()
    assert all(map(matcher.consume_token, tokens[len(grammar.opening) :]))
    assert (matcher.is_accepting(), parse(plan.shape, [text.encode()]).calls) == (True, calls)


def test_nested_elements_are_reported_as_not_enforced():
    assert "maxItems" in family("minimax_m3").plan(tools()).constraint.unenforced


def test_what_tags_cannot_enforce_is_reported_or_refused():
    forms = [ANSWER, {"type": "object", "properties": {"id": {"type": "integer"}}}]
    model, text = family("glm"), NATIVE_FORMATS["glm"].spell([("get", {"id": 7})])
    plan = model.plan(tools({"anyOf": forms}))
    assert (plan.constraint.unenforced, model.refusal(plan, text)) == ({"anyOf"}, None)
    assert model.read(plan, text).calls == [("get", {"id": 7})]
    with pytest.raises(GatewayError, match="anyOf"):
        model.plan(tools({"anyOf": forms}, strict=True))


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["hermes", "gemma4", "lfm2", "qwen_xml", "minimax_m3"])
def test_deep_nesting_does_not_overflow_the_stack(name):
    model, form = family(name), NATIVE_FORMATS[name]
    once, twice = (form.spell([("get", {"extra": {"a": v}})]) for v in ([7], [[7]]))
    item = "]<]minimax[>[<item>", "]<]minimax[>[</item>"
    opener, closer = item if name == "minimax_m3" else "[]"
    assert once.replace("7", f"{opener}7{closer}") == twice
    deep = once.replace("7", f"{opener * 3000}7{closer * 3000}")
    assert parse(model.plan(tools()).shape, [deep.encode()]).finish == "tool_calls"


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["llama3", "llama4", "muse", "harmony", "qwen_xml", "gemma4"])
def test_as_many_tools_as_a_request_may_have_make_a_grammar(name):
    names = [sha256(bytes(at)).hexdigest() for at in range(512)]
    model, call = family(name), (names[-1], {"name": "x"})
    plan = model.plan([{"function": {"name": each, "parameters": ANSWER}} for each in names])
    text = NATIVE_FORMATS[name].spell([call])
    assert (model.refusal(plan, text), model.read(plan, text).calls) == (None, [call])


def test_the_setting_takes_the_name_of_each_family():
    names = get_args(ModelSettings.model_fields["tool_format"].annotation)
    assert set(names) == {"auto", "generic", *NATIVE_FORMATS}

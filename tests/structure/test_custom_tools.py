"""A custom tool's grammar holds its text, however the model's family spells a string."""

import json
import re
from itertools import product

import pytest

from gateway.chat.conversation import Conversation, Message, Text, Tool, ToolChoice
from gateway.chat.custom_tools import InputReader, custom_tool, whole_input
from gateway.chat.formats.registry import NATIVE_FORMATS
from gateway.chat.plan import plan_chat
from gateway.constraints.answer import OutputFormat
from gateway.constraints.builder import GrammarBuilder
from gateway.constraints.input_grammar import COMMON, InputGrammar
from gateway.constraints.input_rules import InputRules
from gateway.errors import GatewayError
from tests.support.grammars import accepts, compiled
from tests.support.patches import GRAMMAR, PATCH
from tests.support.replies import family

NESTED = r"""
?start: value
value: "[" [value ("," value)*] "]" | ESCAPED_STRING | SIGNED_NUMBER | NOTE "\n" value | "nil"i
NOTE: "#" /.*/
%import common (ESCAPED_STRING, SIGNED_NUMBER)
%import common.WS -> SPACE
%ignore SPACE
"""
# One family for each way of writing a string. `make test-all` takes the others too.
QUICK = ("hermes", "qwen_xml", "gemma4", "lfm2")
FAMILIES = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.heavy) for name in NATIVE_FORMATS
]


def planned(model, syntax, definition, **fields):
    tools = [custom_tool("edit", None, InputGrammar(syntax, definition)), Tool("other")]
    fields = {"tool_choice": ToolChoice("named", ["edit"])} | fields
    conversation = Conversation(messages=[Message("user", [Text("Hi")])], tools=tools, **fields)
    return plan_chat(model.chat, conversation)


def spelled(model, text):
    return model.reply.tool_format.spell([("edit", {"input": text})])


def as_string(syntax, definition):
    builder = GrammarBuilder()
    rules = InputRules(InputGrammar(syntax, definition), "tools", builder)
    grammar = compiled(builder.build(rules.quoted, "tools").source)
    return lambda text: accepts(grammar, json.dumps(text, ensure_ascii=False))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_patch_passes_as_the_family_spells_it_and_a_broken_one_does_not(name):
    model = family(name)
    plan = planned(model, "lark", GRAMMAR)
    for text in (PATCH, f"{PATCH}\n"):
        assert model.refusal(plan, spelled(model, text)) is None
        assert model.read(plan, spelled(model, text)).calls == [("edit", {"input": text})]
    for broken in (PATCH.replace("\n+\n", "\nx\n"), PATCH.removesuffix("=== Done"), ""):
        assert model.refusal(plan, spelled(model, broken))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("syntax", "definition", "pattern"),
    [
        ("regex", r"[^;]*;\d\n?", r"[^;]*;\d\n?"),
        ("lark", 'start: "(" start ")" | /[^();]*/ ";"', r"(\(*)[^();]*;(\)*)"),
    ],
)
def test_whatever_the_grammar_allows_is_read_as_text_that_fits(name, syntax, definition, pattern):
    model = family(name)
    plan = planned(model, syntax, definition)
    # The family's own closing marks are the likeliest way out of a string.
    closing = spelled(model, "\0").replace("\\u0000", "\0").partition("\0")[2]
    fragments = [spelled(model, ""), closing, closing.strip(), *'();1"\\n\n<', "\\n", '\\"']
    replies = [model.ramble(plan, seed, fragments, most=400) for seed in range(4)]
    assert any(replies)
    for reply in filter(None, replies):
        [(_, arguments)] = model.read(plan, reply).calls
        found = re.fullmatch(pattern, arguments["input"])
        assert found, reply
        assert len(set(map(len, found.groups()))) <= 1


def test_a_call_beside_a_json_answer_is_held_too():
    model = family("llama3")
    output = OutputFormat("json", {"type": "object", "required": ["a"]}, "format")
    plan = planned(model, "lark", GRAMMAR, tool_choice=ToolChoice(), output=output)
    assert model.refusal(plan, spelled(model, PATCH)) is None
    assert model.refusal(plan, '{"a": 1}') is None
    assert model.refusal(plan, spelled(model, "no patch"))


@pytest.mark.parametrize(
    "pattern",
    [
        r"^.*\n.?$",
        r'(?s).{2,3}|"',
        r"(?i)a+?[^A\\]",
        r"[]\n-]*\\(?P<x>\"|/)",
        r"\s*\S(?i:A)|\x0a\.",
        r"(|a)(\w|\t){2}",
        r"[\"a]{2,}\D",
    ],
)
def test_a_pattern_matches_what_it_does_in_python(pattern):
    allows = as_string("regex", pattern)
    for size in range(4):
        for text in map("".join, product('aA"\\\n\t]./', repeat=size)):
            assert allows(text) == bool(re.fullmatch(pattern, text)), text


def test_rules_that_contain_themselves_may_put_one_escape_after_another():
    allows = as_string("lark", NESTED)
    for text in ('[ "a\\"",\n\t"b" , -1.5e3,[[NiL]] ]\n', '# "a" \\ b\n"c"', "#\n[]"):
        assert allows(text), text
    for text in ("[[1]", '["a" "b"]', "# a", '"a', "1 2", ""):
        assert not allows(text), text


def test_larks_ranges_counts_and_escapes():
    allows = as_string("lark", 'start: A ~ 2..3 "\\x41"~2 b{,1}\r\nA: "0".."2"\r\n!b: /\\/x/i')
    assert all(map(allows, ["01AA", "210AA/X"]))
    assert not any(map(allows, ["0AA", "03AA", "0101AA", "01A", "01AA/x/x"]))


@pytest.mark.heavy
@pytest.mark.parametrize("name", COMMON)
def test_common_terminals_are_llguidances(name):
    lark = f"start: {name}\n%import common.{name}"
    ours, theirs = as_string("lark", lark), compiled(lark)
    texts = [*map("".join, product('1aF_.e-"\\ \t\r\n#/*', repeat=2)), *"1aZ \r\n\f#"]
    texts += ["1e5", "-1.e+2", "+.5", "e-1", '"a\\""', "/* * **/", "/**/*/", "-- a", "// a\n"]
    assert [t for t in texts if ours(t)] == [t for t in texts if accepts(theirs, t)] != []


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", "start: missing", "missing"),
        ("lark", 'start: "a', "lexer error"),
        ("lark", "start: %json {}", "%json"),
        ("lark", "start: a\na[lazy]: /.*/", "'['"),
        ("lark", 'start: A\nA: /a+/ & ~"aa"', "'&'"),
        ("regex", "(?=a)b", "look-around"),
        ("regex", "(?x) a", "flags"),
        ("lark", 'start: "a"\nunused: /(/', "malformed"),
        ("lark", 'start: "a"\nunused: "ab".."z"', "malformed"),
        (
            "lark",
            "start: a0\n" + "".join(f'a{i}: "x" a{i + 1}\n' for i in range(400)) + "a400:",
            "",
        ),
    ],
    ids=range(10),
)
def test_a_grammar_that_cannot_be_enforced_is_refused(syntax, definition, cause):
    with pytest.raises(GatewayError, match=re.escape(cause) or "nest") as caught:
        as_string(syntax, definition)
    assert (caught.value.code, caught.value.param) == ("invalid_grammar", "tools")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"input": PATCH}), PATCH),
        ('{ "input" :\n"a\\ud83dz\\ud83d"\n}', "a\ufffdz\ufffd"),
        ('{"input": "cut\\u00', "cut"),
        ('{"inp', ""),
        # What an upstream may write.
        ('{"why": 1, "input": "late"}', "late"),
        ('{"patch": "a"}', '{"patch": "a"}'),
        ("bare " * 100, "bare " * 100),
        ('{"input": "a\\d and so on and on', "a\\d and so on and on"),
    ],
    ids=range(8),
)
def test_the_text_is_the_same_however_its_arguments_are_split(arguments, text):
    reader = InputReader()
    assert "".join(map(reader.feed, arguments)) + reader.finish() == whole_input(arguments) == text

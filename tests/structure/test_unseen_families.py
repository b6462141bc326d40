"""What is worked out from a template that belongs to no family, and from how a prompt ends."""

import json

import pytest

from backends.base import Candidate, Delta, TokenScore
from gateway.chat.conversation import Message, Text, ToolCall
from gateway.chat.events import TextDelta
from gateway.chat.parser import ChatParser
from gateway.chat.reader import ReplyShape
from tests.support.replies import Model, family, parse
from tests.support.scripted import TEMPLATE
from tests.support.server import serving
from tests.support.templates import TEMPLATES, with_calls

PARAMETERS = {"properties": {"city": {"type": "string"}, "days": {"type": "array"}}}
TOOLS = [{"function": {"name": "get", "parameters": PARAMETERS}}, {"function": {"name": "now"}}]
CALLS = [("get", {"days": [1, "a"], "city": "Zug"}), ("now", {})]
EACH = "{%% for key, value in arguments.items() %%}%s{%% endfor %%}"
UNREADABLE = with_calls("{{ name }}" + EACH % " --{{ key }} {{ value }}")


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (
            with_calls('<|do|>{"n": {{ loop.index }}, "{{ name }}": {{ arguments | tojson }}}'),
            '<|do|>{"n":7,"get":{"days":[1,"a"],"city":"Zug"}} <|do|>{"n": 8, "now": {}}',
        ),
        (
            with_calls(
                "<|run|>{{ call.id }}:{{ name }}<|with|>{{ arguments | tojson }}", "", "<|go|>"
            ),
            '<|run|>x1:get<|with|>{"days": [1, "a"], "city": "Zug"}<|run|>x2:now<|with|>{}',
        ),
        (
            with_calls("<use {{ name }}>" + EACH % "<set {{ key }}>{{ value }}</set>" + "</use>"),
            "<use get>\n<set days>[1, 'a']</set><set city>Zug</set></use>\n<use now></use>",
        ),
    ],
    ids=["json", "name then json", "tags"],
)
def test_calls_are_worked_out_from_sample_turns(source, text):
    model = Model(source)
    plan = model.plan(TOOLS)
    assert (model.reply.tool_format.name, model.reply.is_native) == ("derived", True)
    assert model.refusal(plan, f"Wait. {text}") is None
    assert model.read(plan, f"Wait. {text}").parts == ("", "Wait.", CALLS)
    assert model.refusal(plan, text.replace("city", "town"))


def test_thinking_is_worked_out_from_a_sample_turn():
    mused = (
        "{{ '<|hm|>' ~ m.reasoning_content ~ '<|so|>\n' if m.reasoning_content }}{{ m.content }}"
    )
    model = Model(TEMPLATE.replace("{{ m.content }}", mused))
    assert model.reply.markers == ("<|hm|>", "<|so|>")
    assert model.read(model.plan(), "<|hm|>A.<|so|>\nB.").parts == ("A.", "B.", [])


def test_channels_are_recognised_whatever_the_template_makes_of_calls():
    model = Model("{# <|channel|> <|start|>assistant #}" + UNREADABLE)
    assert model.reply.tool_format.name == "harmony"


def test_a_template_that_lists_tools_and_drops_calls_has_them_spelled_for_it():
    model = Model("{{ tools | tojson }} Put arguments in <tool_call> tags." + TEMPLATE)
    turn = Message("assistant", [ToolCall("a", "get", '{"city": "Zug"}')])
    prompt = model.plan(TOOLS, [Message("user", [Text("Hi")]), turn]).prompt
    assert model.reply.tool_format.name == "hermes"
    assert '{"name": "get", "arguments": {"city": "Zug"}}' in prompt


@pytest.mark.parametrize(
    ("name", "ending", "text", "parts"),
    [
        ("hermes", "", "<think>\nA</think>\n\nB", ("A", "B")),
        ("hermes", "<think>\n", "\nA</think>B", ("A", "B")),
        ("hermes", "<think>So", "\nA</think>B", ("\nA", "B")),
        ("hermes", "<think>So</think>", "\n\nB", ("", "B")),
        ("hermes", "<think>So</think>Well,", "\n<think>B", ("", "\n<think>B")),
        ("hermes", "Well,", "<think>B", ("", "<think>B")),
        (
            "harmony",
            "<|channel|>analysis<|message|>So",
            " A<|end|><|start|>assistant<|channel|>final<|message|>B",
            (" A", "B"),
        ),
        ("harmony", "<|channel|>final<|message|>Well,", " B<|end|>", ("", " B")),
        ("kimi_k3", "<|open|>response<|sep|>", "B<|close|>response<|sep|>", ("", "B")),
    ],
)
def test_a_reply_starts_where_its_prompt_ends(name, ending, text, parts):
    model = family(name)
    question = Message("user", [Text("What does <think> mean?")])
    start = model.reply.opening.start(model.plan(messages=[question]).prompt + ending)
    where = {"in_text": start.in_text, "continues": start.continues}
    shape = ReplyShape(start.thinking, start.state, model.reply.tool_format, {}, False, **where)
    assert parse(shape, [text.encode()]).parts[:2] == parts


@pytest.mark.parametrize(
    ("name", "ending"),
    [("hermes", "<|assistant|>"), ("harmony", "<|start|>assistant<|channel|>final<|message|>")],
)
def test_a_decision_is_read_where_the_answer_begins(name, ending):
    model = family(name)
    assert model.reply.opening.into_answer(model.plan().prompt).endswith(f"Hi{ending}")


def test_a_channels_header_counts_as_neither_reasoning_nor_content():
    model = family("harmony")
    words = "<|channel|> analysis <|message|> Hm <|end|> <|start|> assistant <|channel|> final"
    parser, events = ChatParser(model.plan().shape), []
    for word in [*words.split(), "<|message|>", "Yes"]:
        score = TokenScore(word.encode(), 0.0, list[Candidate]())
        events += parser.parse(Delta(0, word, [score], tokens=1))
    scored = [s.piece for each in events if isinstance(each, TextDelta) for s in each.scores]
    assert (parser.reasoning_tokens, scored) == (5, [b"Yes"])


def test_a_template_that_teaches_no_tools_gets_the_generic_format_with_no_warning():
    assert Model(TEMPLATE).reply.tool_format.name == "generic"
    assert not Model(TEMPLATE).reply.is_foreign


def test_the_banner_the_log_and_the_list_of_models_say_what_a_model_got(tmp_path):
    sources = {"known": "{# <think> #}" + TEMPLATES["qwen_xml"], "odd": UNREADABLE}
    config = "".join(
        f'[models.{name}]\nsource = "a/b"\nbackend = "scripted"\n'
        f"chat_template = {json.dumps(source)}\n"
        for name, source in sources.items()
    )
    with serving(tmp_path, config) as server:
        cards = server.http.get("/v1/models").json()["data"]
        log, _, banner = server.log.partition("is ready at")
    assert {card["id"]: (card["tool_format"], card.get("thinking")) for card in cards} == {
        "known": ("qwen_xml", "<think>...</think>"),
        "odd": ("generic", None),
    }
    for text in (log, banner):
        assert "qwen_xml tool calls, thinking in <think>...</think>" in text
        assert text.count("could not be worked out") == 1

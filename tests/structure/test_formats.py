"""Finding a format from a template, and how a constraint follows a thought."""

import json
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.base import Vocabulary
from backends.engine.stops import TextStream
from backends.escaping import Escaper
from gateway.apis.openai.chat.decode import decode_prompt
from gateway.chat.plan import plan_chat
from gateway.chat.prompt import ChatFormat
from gateway.chat.reader import ReplyReader
from schemas.openai.chat import ChatPrompt
from tests.support.grammars import accepts, compiled
from tests.support.scripted import CONTROL
from tests.support.templates import TEMPLATES, THINKING
from tests.support.wire import user

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "unit": {"$ref": "#/$defs/Unit"},
        "days": {"type": "array", "items": {"type": "integer"}},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["city"],
    "$defs": {"Unit": {"type": "string", "enum": ["c", "cf"]}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get", "description": "Weather", "parameters": PARAMETERS},
    },
    {"type": "function", "function": {"name": "get_time"}},
]
WEATHER = (
    "get",
    {"city": 'Zürich "}{" \\ 🌧\n</tool_call>', "unit": "c", "days": [1, 2], "note": None},
)
TIME = ("get_time", {})


def chat_format(source):
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return ChatFormat(source, Vocabulary(1, 1, CONTROL, named), Escaper(CONTROL))


def prepare(source, **fields):
    chat = chat_format(source)
    plan = plan_chat(
        chat, decode_prompt(ChatPrompt(**{"messages": user("Hi"), "tools": TOOLS} | fields))
    )
    lead = (
        f"Hm.{chat.reply.thinking.closer}{chat.reply.thinking.gap}"
        if plan.shape.thinking_state == "open"
        else ""
    )
    return plan, plan.constraint and compiled(plan.constraint.source, chat.reply.markers), lead


def read(plan, *pieces):
    reader, stream = ReplyReader(plan.shape), TextStream([])
    parts = [part for piece in pieces for part in reader.feed(stream.push(piece)[0])]
    texts, calls = {"reasoning": "", "content": ""}, []
    for part in parts + reader.feed("", last=True):
        if part.kind == "call":
            calls.append([part.text, ""])
        elif part.kind == "arguments":
            calls[-1][1] += part.text
        else:
            texts[part.kind] += part.text
    assert reader.calls_are_whole == bool(calls)
    return texts["reasoning"], texts["content"], [(name, json.loads(text)) for name, text in calls]


def read_at_every_split(plan, text):
    data = text.encode()
    whole = read(plan, data)
    assert read(plan, *(data[at : at + 1] for at in range(len(data)))) == whole
    assert all(read(plan, data[:at], data[at:]) == whole for at in range(len(data)))
    return whole


def history(calls):
    made = [
        {"id": f"call_{i}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for i, (name, arguments) in enumerate(calls)
    ]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": f"Result {c['id']}"} for c in made
    ]
    return [*user("Hi"), {"role": "assistant", "tool_calls": made}, *results]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_format_is_detected_and_the_prompt_has_tools_and_calls(name):
    reply = chat_format(TEMPLATES[name]).reply
    assert (reply.tool_format.name, reply.is_native) == (name, name != "generic")
    plan, *_ = prepare(TEMPLATES[name], messages=history([("get", {"city": "Zürich"})]))
    assert "Zürich" in plan.prompt
    assert "Weather" in plan.prompt


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_result_of_parallel_calls_is_lost(name):
    plan, *_ = prepare(TEMPLATES[name], messages=history([WEATHER, TIME]))
    assert all(text in plan.prompt for text in ("Result call_0", "Result call_1", "Zürich"))


_TRICKY = ["a", " ", "\n", '"', "\\", "{", "}", "]", ",", "é", "<tool_call>", "</tool_call>", "<"]


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=25)
@given(
    cities=st.lists(
        st.lists(st.sampled_from(_TRICKY), max_size=6).map("".join), min_size=1, max_size=3
    ),
    cuts=st.lists(st.integers(0, 300), max_size=8),
)
def test_any_arguments_are_read_back_from_any_pieces(name, cities, cuts):
    plan, _, lead = prepared(name)
    form = plan.shape.tool_format
    calls = [("get", {"city": city}) for city in cities][: 1 if form.between is None else None]
    data = (lead + form.spell(calls)).encode()
    pieces = [data[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert read(plan, *pieces)[1:] == ("", calls)


@cache
def prepared(name):
    return prepare(TEMPLATES[name])


@pytest.mark.parametrize(
    ("effort", "text", "reasoning"),
    [
        (None, "<think>\nUse <tool_call> {</think>\n\n", "Use <tool_call> {"),
        (None, "", ""),
        ("high", "So.\n</think>\n\n", "So."),
        ("none", "", ""),
    ],
)
def test_a_constraint_starts_after_the_thinking(effort, text, reasoning):
    plan, grammar, _ = prepare(THINKING, tools=[], guided_regex=" ?yes", reasoning_effort=effort)
    assert [accepts(grammar, text + answer) for answer in (" yes", "no")] == [True, False]
    assert read_at_every_split(plan, text + " yes") == (reasoning, " yes", [])
    assert accepts(grammar, "<think>a</think>\n\nyes") == (effort != "none")

    plan, grammar, _ = prepare(THINKING, reasoning_effort=effort)
    call = text + plan.shape.tool_format.spell([TIME])
    assert accepts(grammar, call)
    assert read_at_every_split(plan, call) == (reasoning, "", [TIME])


def test_a_template_without_a_system_role_still_gets_its_text():
    source = (
        "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}"
        "[{{ m.content }}]{% endfor %}"
    )
    plan, *_ = prepare(source, tools=[], messages=[{"role": "system", "content": "A"}, *user("B")])
    assert plan.prompt == "[A\n\nB]"

"""Each format's grammar and reader, against each other and against templates.

With CHAT_TEMPLATES set to llama.cpp's `models/templates` folder, the real ones are used too.
"""

import json
import os
from functools import cache
from itertools import pairwise
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.base import Vocabulary
from backends.engine.stops import TextStream
from backends.escaping import Escaper
from gateway.apis.openai.chat.decode import decode_prompt
from gateway.chat.formats.registry import NATIVE_FORMATS
from gateway.chat.plan import plan_chat
from gateway.chat.prompt import ChatFormat
from gateway.chat.reader import ReplyReader
from schemas.openai.chat import ChatPrompt
from tests.support.grammars import accepts, compiled, ramble
from tests.support.scripted import CONTROL
from tests.support.templates import TEMPLATES, THINKING
from tests.support.wire import user

REAL = {
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "ibm-granite-granite-4.0": "hermes",
    "Qwen3-Coder": "qwen_xml",
    "Qwen3.5-4B": "qwen_xml",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3",
    "meta-llama-Llama-3.3-70B-Instruct": "llama3",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral_args",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral_args",
    "google-gemma-2-2b-it": "generic",
    "microsoft-Phi-3.5-mini-instruct": "generic",
    "HuggingFaceTB-SmolLM3-3B": "generic",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "generic",
}
SOURCES = {name: (source, name) for name, source in TEMPLATES.items()}
if folder := os.environ.get("CHAT_TEMPLATES"):
    SOURCES |= {name: (Path(folder, f"{name}.jinja").read_text(), REAL[name]) for name in REAL}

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


@pytest.mark.parametrize("name", SOURCES)
def test_the_format_is_detected_and_is_the_one_that_the_template_writes(name):
    source, expected = SOURCES[name]
    reply = chat_format(source).reply
    assert (reply.tool_format if reply.is_native else None) is NATIVE_FORMATS.get(expected)
    call = ("get", {"city": "Zürich", "days": [1, 2]})
    plan, *_ = prepare(source, messages=history([call]))
    assert plan.shape.tool_format.is_written_by(plan.prompt, call)
    assert "Weather" in plan.prompt


@pytest.mark.parametrize("name", SOURCES)
def test_no_result_of_parallel_calls_is_lost(name):
    plan, *_ = prepare(SOURCES[name][0], messages=history([WEATHER, TIME]))
    assert all(text in plan.prompt for text in ("Result call_0", "Result call_1", "Zürich"))


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize(
    "calls", [[WEATHER], [TIME], [TIME, WEATHER, TIME]], ids=["a", "b", "many"]
)
def test_calls_are_accepted_and_read_wherever_their_bytes_are_split(name, calls):
    plan, grammar, lead = prepare(SOURCES[name][0])
    form = plan.shape.tool_format
    calls = calls if form.between else calls[-1:]
    for content in ["", "Let me look."] if form.follows_text else [""]:
        text = lead + (content and f"{content}\n") + form.spell(calls)
        assert accepts(grammar, text)
        assert read_at_every_split(plan, text)[1:] == (content, calls)
    assert accepts(grammar, f"{lead}It is <sunny> [today]. ")
    assert read_at_every_split(plan, f"{lead}It is <sunny> [today]. <")[1:] == (
        "It is <sunny> [today]. <",
        [],
    )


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
    calls = [("get", {"city": city}) for city in cities][: None if form.between else 1]
    data = (lead + form.spell(calls)).encode()
    pieces = [data[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert read(plan, *pieces)[1:] == ("", calls)


@cache
def prepared(name):
    return prepare(TEMPLATES[name])


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_was_not_allowed_cannot_be_written(name):
    def allows(calls, **fields):
        plan, grammar, _ = prepare(TEMPLATES[name], **fields)
        return accepts(grammar, plan.shape.tool_format.spell(calls) if calls else "No.")

    named = {"type": "function", "function": {"name": "get"}}
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    assert not any(allows([call]) for call in [("rm", {}), ("get", {}), ("get_time", {"a": "b"})])
    assert not allows([("get", {"city": "x", "unit": "k"})])
    assert not allows([TIME, TIME], parallel_tool_calls=False)
    assert [allows(c, tool_choice="none") for c in ([], [TIME])] == [True, False]
    assert [allows(c, tool_choice="required") for c in ([], [TIME])] == [False, True]
    assert [allows(c, tool_choice=named) for c in ([], [TIME], [WEATHER])] == [False, False, True]
    assert [allows(c, tool_choice=subset) for c in ([], [TIME], [WEATHER])] == [True, False, True]


@pytest.mark.parametrize("name", TEMPLATES)
def test_with_a_schema_too_the_reply_is_a_call_or_an_answer(name):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    plan, grammar, _ = prepare(TEMPLATES[name], guided_json=schema)
    call, answer = plan.shape.tool_format.spell([WEATHER]), '{"name": "get <tool_call>"}'
    assert [accepts(grammar, text) for text in (call, answer, '{"name": "get"}', "No.")] == [
        True
    ] * 3 + [False]
    assert read_at_every_split(plan, call) == ("", "", [WEATHER])
    assert read_at_every_split(plan, answer) == ("", answer, [])


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_the_grammar_allows_reads_as_valid_calls(name):
    parameters = PARAMETERS | {
        "properties": PARAMETERS["properties"] | {"city": {"type": "string", "maxLength": 9}}
    }
    tools = [{"function": {"name": "get", "parameters": parameters}}, TOOLS[1]]
    plan, grammar, _ = prepare(TEMPLATES[name], tools=tools, tool_choice="required")
    # Few rambles get past the quote that ends the shorter name.
    other = prepare(TEMPLATES[name], tools=tools[1:], tool_choice="required")[1]
    replies = filter(None, [ramble(other, 0), *(ramble(grammar, seed, 600) for seed in range(20))])
    calls = [call for reply in replies for call in read(plan, reply.encode())[2]]
    assert {tool for tool, _ in calls} == {"get", "get_time"}
    for tool, arguments in calls:
        jsonschema.validate(arguments, parameters if tool == "get" else {"const": {}})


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

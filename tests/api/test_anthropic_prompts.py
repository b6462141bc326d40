"""What conversation a request of Anthropic's becomes."""

import pytest

from gateway.apis.anthropic.decode import decode_prompt
from gateway.apis.anthropic.errors import word_error
from gateway.apis.anthropic.signatures import sign
from gateway.chat.conversation import Image, Message, Reasoning, Text, ToolCall
from gateway.errors import GatewayError, unavailable, validated
from gateway.models.upstream_errors import from_body
from schemas.anthropic.requests import MessagesPrompt
from tests.support.wire import user

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PDF = {"type": "document", "source": {"type": "url", "url": "report.pdf"}}
USE = {"type": "tool_use", "id": "a", "name": "read", "input": {}}


def decoded(messages=None, is_upstream=False, **fields):
    body = {"model": "m", "messages": messages or user("Hi")} | fields
    return decode_prompt(validated(MessagesPrompt, body), is_upstream)


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def turn(role, *blocks, **fields):
    return {"role": role, "content": list(blocks)} | fields


def result(*blocks, **fields):
    return {"type": "tool_result", "tool_use_id": "a", "content": list(blocks)} | fields


def texts(*arguments, **fields):
    return [(each.role, each.text) for each in decoded(*arguments, **fields).messages]


def test_the_billing_line_is_dropped_and_nothing_else():
    line = "x-anthropic-billing-header: cc_version=1.2.3;"
    assert texts(system=[text(line), text("A"), text("B")])[0] == ("system", "A\n\nB")
    assert texts(system=f"{line}\nA")[0] == ("system", "A")
    assert texts(user(line), system=[text(line)]) == [("user", line)]


def test_a_string_and_a_block_are_the_same_turn():
    roles = ["user", "system", "assistant", "user"]
    strings = [{"role": role, "content": f"{role} says"} for role in roles]
    assert decoded(strings) == decoded([turn(role, text(f"{role} says")) for role in roles])
    assert texts(strings) == [(role, f"{role} says") for role in roles]


def test_a_system_turn_can_end_at_the_next_question():
    brief = turn("system", text("Brief"), clear_at="next_user_message")
    assert texts([*user("A"), brief])[-1] == ("system", "Brief")
    assert "Brief" not in str(texts([*user("A"), brief, turn("assistant", text("B")), *user("C")]))


def test_results_follow_their_calls_and_keep_the_users_text():
    blocks = [text("Also this."), result(text("No such file"), is_error=True)]
    messages = decoded([*user("Go"), turn("assistant", USE), turn("user", *blocks)]).messages
    assert messages[1:] == [
        Message("assistant", [ToolCall("a", "read", {})]),
        Message("tool", [Text("Error: No such file")], call_id="a"),
        Message("user", [Text("Also this.")]),
    ]


def test_an_image_keeps_its_place_among_texts():
    [message] = decoded([turn("user", text("A"), text("B"), IMAGE, text("C"))]).messages
    image = Image("messages[0].content[2]", "data:;base64,AA==")
    assert message.parts == [Text("A\n\nB"), image, Text("C")]


@pytest.mark.parametrize("block", [PDF, {"type": "video"}], ids=["pdf", "video"])
def test_what_cannot_be_read_is_refused_except_in_a_result(block):
    with pytest.raises(GatewayError, match=rf"messages\[0\].content\[1\].*'{block['type']}'"):
        decoded([turn("user", text("See"), block)])
    note = f"[The tool's {block['type']} is left out, as this model cannot read it.]"
    assert texts([turn("user", result(text("Shot:"), block))]) == [("tool", f"Shot:\n\n{note}")]
    page = {"type": "document", "source": {"type": "content", "content": [block]}}
    assert texts([turn("user", result(page))]) == [("tool", note)]


def test_documents_and_search_results_of_text_are_read():
    plain = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    nested = {"type": "document", "source": {"type": "content", "content": [text("N")]}}
    found = {"type": "search_result", "title": "F", "source": "S", "content": [text("C")]}
    assert texts([turn("user", plain, nested, found)]) == [("user", "\n\n".join("TDNFSC"))]


@pytest.mark.parametrize(
    ("block", "parts"),
    [
        ({"type": "thinking", "thinking": "Hm", "signature": "theirs"}, [Reasoning("Hm")]),
        ({"type": "thinking", "thinking": "", "signature": sign("Hm ☃")}, [Reasoning("Hm ☃")]),
        ({"type": "thinking", "thinking": "", "signature": "not ☃ ours"}, []),
        ({"type": "redacted_thinking", "data": "sealed"}, []),
        ({"type": "web_search_tool_result", "content": {"type": "its_error"}}, []),
    ],
    ids=range(5),
)
def test_thoughts_are_replayed(block, parts):
    messages = decoded([*user("A"), turn("assistant", block, text("B")), *user("C")]).messages
    assert messages[1].parts == [*parts, Text("B")]


def test_an_empty_prefill_is_none():
    assert decoded([*user("Hi"), turn("assistant", text(""))]) == decoded(user("Hi"))


def test_a_deferred_tool_is_offered_once_the_conversation_brings_it_in():
    tools = [{"name": "late", "defer_loading": True}, {"name": "find"}]

    def offered(*blocks, more=()):
        return [t.name for t in decoded([turn("user", *blocks)], tools=[*tools, *more]).tools]

    def change(kind, **tool):
        return {"type": f"tool_{kind}", "tool": tool}

    assert offered(text("Hi")) == ["find"]
    assert offered(result({"type": "tool_reference", "tool_name": "late"})) == ["find", "late"]
    assert offered(change("addition", name="late"), change("removal", name="find")) == ["late"]
    assert offered(change("addition", definition={"name": "new"})) == ["find", "new"]
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert offered(text("Hi"), more=[search]) == ["late", "find"]


@pytest.mark.parametrize(
    ("fields", "local", "upstream"),
    [
        ({}, "none", None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "none", "none"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "medium", "medium"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, "high", "high"),
    ],
    ids=range(4),
)
def test_a_model_thinks_only_when_asked(fields, local, upstream):
    assert decoded(**fields).reasoning_effort == local
    assert decoded(is_upstream=True, **fields).reasoning_effort == upstream


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [turn("user", {"type": "text"})]}, "messages[0].content[0].text"),
        ({"messages": [turn("tool", text("A"))]}, "messages[0].role"),
        ({"messages": [turn("assistant")]}, "messages"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [{"description": "nameless"}]}, "tools[0].name"),
        ({"tools": [{"name": "a"}, {"name": "a"}]}, "tools"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
    ],
    ids=range(7),
)
def test_a_bad_request_names_its_field(fields, named):
    with pytest.raises(GatewayError) as caught:
        decoded(**fields)
    assert caught.value.param == named


@pytest.mark.parametrize(
    "words",
    [
        "This model's maximum context length is 4096 tokens. However, your messages resulted in "
        "5000 tokens.",
        "This model's maximum context length is 4096 tokens. However, your request has 5000 input "
        "tokens.",
        "request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it",
    ],
    ids=["openai", "vllm", "llama.cpp"],
)
def test_an_upstreams_overflow_is_reworded(words):
    _, reply = word_error(from_body("m", {"error": {"message": words}}, 400), 400)
    assert reply.error.message == "prompt is too long: 5000 tokens > 4096 maximum"


def test_a_full_queue_is_an_overload_and_a_broken_model_is_not():
    status, reply = word_error(unavailable("Full.", "queue_full"), 503)
    assert (status, reply.error.type) == (529, "overloaded_error")
    assert word_error(unavailable("Cannot be loaded."), 503)[0] == 503

"""Thoughts that the server closes, and messages that the model continues."""

import json

import pytest

from gateway.chat.formats.hermes import HERMES
from gateway.chat.formats.qwen_xml import QWEN_XML
from tests.support.scripted import TEMPLATE, say
from tests.support.server import on_one_backend, serving
from tests.support.templates import THINKING
from tests.support.wire import CHAT, COUNTING, refused, user

LONG = "".join(f"Step {n}. " for n in range(12))
LOOP = "Wait, that is not right. " * 27
OBJECT = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


def thinks(thought=LONG, answer="Yes.", opener="<think>"):
    return user(say(f"{opener}{thought}</think>\n\n{answer}"))


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    def model(name, template, settings=""):
        source = 'source = "a/b"\nbackend = "scripted"\ncontext = 4096'
        return f"[models.{name}]\n{source}\nchat_template = {json.dumps(template)}\n{settings}\n"

    config = model("chat", THINKING)
    config += model("set", TEMPLATE, "thinking_budget = 7\nloop_guard = false")
    config += model("qwen", THINKING, 'tool_format = "qwen_xml"')
    with serving(tmp_path_factory.mktemp("thinker"), config) as server:
        yield server


def post(server, path=CHAT, **fields):
    response = server.http.post(path, json={"model": "chat"} | fields)
    assert response.status_code == 200, response.text
    return response


def reply(server, messages=None, **fields):
    [choice] = post(server, messages=messages or thinks(), **fields).json()["choices"]
    message = choice["message"]
    return message.get("reasoning_content"), message["content"], choice.get("reasoning_cut")


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 7},
        {"reasoning_budget_tokens": 7, "thinking": True},
        {"thinking_budget_tokens": 7, "thinking_token_budget": -1},
        {"thinking_budget": 7, "reasoning": "high"},
        {"thinking": {"type": "enabled", "budget_tokens": 7}},
        {"reasoning": {"max_tokens": 7}},
    ],
    ids=range(6),
)
def test_a_budget_closes_the_thought_and_the_answer_follows(thinker, fields):
    assert reply(thinker, **fields) == ("Step 0.", "Yes.", "budget")


def test_a_thought_that_ends_by_itself_is_left_alone(thinker):
    assert reply(thinker, thinks("So."), thinking_token_budget=50) == ("So.", "Yes.", None)
    assert reply(thinker, user(say("No thought.")), thinking_token_budget=1)[1] == "No thought."


def test_a_thought_that_the_prompt_opened_can_have_no_tokens(thinker):
    fields = {"reasoning_effort": "high", "thinking_token_budget": 0}
    assert reply(thinker, thinks(), **fields) == (None, "Yes.", "budget")


def test_closing_words_stay_text(thinker):
    fields = {"thinking_token_budget": 7, "reasoning_budget_message": "Time <|im_end|> is up."}
    assert reply(thinker, **fields)[0] == "Step 0.\n\nTime <|im_end|> is up."


def test_a_token_limit_keeps_room_for_the_answer_unless_that_is_turned_off(thinker):
    assert reply(thinker, max_tokens=80)[1:] == ("Yes.", "token_limit")
    assert reply(thinker, max_tokens=80, keep_answer_room=False)[1:] == ("", None)


def test_the_loop_guard_and_the_budget_follow_the_request_and_then_the_settings(thinker):
    assert reply(thinker, thinks(LOOP))[1:] == ("Yes.", "loop")
    assert reply(thinker, model="set") == ("Step 0.", "Yes.", "budget")
    fields = {"model": "set", "thinking_token_budget": 1000}
    assert reply(thinker, thinks(LOOP), **fields)[1:] == ("Yes.", None)
    assert reply(thinker, thinks(LOOP), loop_guard=True, **fields)[1:] == ("Yes.", "loop")


def test_a_schema_or_a_call_follows_a_thought_that_was_cut(thinker):
    fields = {"thinking_token_budget": 7, "guided_json": OBJECT}
    assert reply(thinker, thinks(answer='{"a": 12}'), **fields) == (
        "Step 0.",
        '{"a": 12}',
        "budget",
    )
    tools = [{"function": {"name": "f", "parameters": OBJECT}}]
    for mode in ("auto", "required"):
        messages = thinks(answer=HERMES.spell([("f", {"a": 12})]))
        fields = {"tools": tools, "tool_choice": mode, "thinking_token_budget": 7}
        [choice] = post(thinker, messages=messages, **fields).json()["choices"]
        assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"a": 12}'
        assert (choice["finish_reason"], choice["reasoning_cut"]) == ("tool_calls", "budget")


def test_a_call_that_ends_a_thought_with_no_closer_is_not_cut(thinker):
    call = QWEN_XML.spell([("f", {"a": 12})])
    fields = {"tools": [{"function": {"name": "f", "parameters": OBJECT}}], "thinking_budget": 30}
    answered = post(thinker, model="qwen", messages=user(say(f"<think>Hm.{call}")), **fields)
    [choice] = answered.json()["choices"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {"a": 12}
    assert "reasoning_cut" not in choice


def test_each_streamed_choice_says_so_in_its_last_chunk(thinker):
    stream = thinker.client.chat.completions.create(
        model="chat", messages=thinks(), n=2, stream=True, extra_body={"thinking_token_budget": 7}
    )
    choices = [choice for chunk in stream for choice in chunk.choices]
    for index in range(2):
        *earlier, last = (each for each in choices if each.index == index)
        assert "".join(each.delta.content or "" for each in earlier) == "Yes."
        assert not any(each.model_extra for each in earlier)
        assert (last.finish_reason, last.reasoning_cut) == ("stop", "budget")


@pytest.mark.parametrize("fields", [{"reasoning": {"max_tokens": 7}}, {"thinking_budget": 7}])
def test_a_response_says_so_too(thinker, fields):
    whole = post(thinker, "/v1/responses", input=thinks(), **fields).json()
    assert [item["content"][0]["text"] for item in whole["output"]] == ["Step 0.", "Yes."]
    assert (whole["status"], whole["reasoning_cut"]) == ("completed", "budget")
    assert thinker.http.get(f"/v1/responses/{whole['id']}").json()["reasoning_cut"] == "budget"
    with thinker.client.responses.create(
        model="chat", input=thinks(), stream=True, extra_body=fields
    ) as stream:
        assert list(stream)[-1].response.reasoning_cut == "budget"


BEGUN = [*user("Hi"), {"role": "assistant", "content": "Well,"}]
CALLED = [*user("Hi"), {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}]


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "Well,<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": False}, "Well,<|im_end|>\n"),
        ({"continue_final_message": True}, "Well,"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "Well,"),
    ],
)
def test_the_prompt_ends_as_it_is_asked_to(thinker, fields, ending):
    tokens = post(thinker, "/tokenize", messages=BEGUN, **fields).json()["tokens"]
    assert post(thinker, "/detokenize", tokens=tokens).json()["prompt"].endswith(ending)
    usage = post(thinker, messages=BEGUN, max_tokens=1, **fields).json()["usage"]
    assert usage["prompt_tokens"] == len(tokens)


@pytest.mark.parametrize("tools", [[], [{"type": "function", "function": {"name": "f"}}]])
@pytest.mark.parametrize(
    ("begun", "expected"),
    [
        ("<think>Let me", (" see.", "Yes, it is.")),
        ("<think>Let me see.</think>\n\nYes,", (None, " it is.")),
    ],
    ids=["thought", "text"],
)
def test_a_continued_message_goes_on_where_it_stopped(thinker, begun, expected, tools):
    messages = [*thinks("Let me see.", "Yes, it is."), {"role": "assistant", "content": begun}]
    assert reply(thinker, messages, continue_final_message=True, tools=tools)[:2] == expected


@on_one_backend
def test_a_real_model_continues_a_message(server):
    messages = [*user("Count to ten."), {"role": "assistant", "content": COUNTING}]
    fields = {"continue_final_message": True, "max_tokens": 3, "temperature": 0}
    assert reply(server, messages, **fields)[1] == " 6,"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": BEGUN, "add_generation_prompt": True}, "both"),
        ({"messages": user("Hi")}, "assistant's"),
        ({"messages": CALLED}, "no tool calls"),
    ],
)
def test_what_cannot_be_continued_is_refused(thinker, fields, cause):
    assert cause in refused(thinker, continue_final_message=True, **fields)["message"]

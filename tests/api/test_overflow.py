import pytest

from gateway.chat.conversation import Message
from gateway.chat.turns import droppable
from tests.support import scripted
from tests.support.scripted import say
from tests.support.server import serving
from tests.support.wire import chat, chat_stream, complete, refused

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
SLIDING = (
    '[models.sliding]\nsource = "c/d"\nbackend = "scripted"\ncontext = 400\noverflow = "shift"'
)


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    config = scripted.config(model='aliases = ["chat"]\ncontext = 400\noverflow = "truncate"')
    with serving(tmp_path_factory.mktemp("short"), config + SLIDING) as server:
        yield server


@pytest.mark.parametrize(
    ("roles", "groups"),
    [
        ("su", []),
        ("suauau", [[1, 2], [3, 4]]),
        ("sauattasu", [[1], [2, 3, 4, 5, 6]]),
        ("suatattat", [[2, 3], [4, 5, 6]]),
        ("uautau", [[0, 1, 2, 3, 4]]),
        ("uautatat", [[4, 5]]),
        ("s", []),
    ],
)
def test_turns_go_whole_and_calls_stay_with_their_results(roles, groups):
    assert droppable([Message(ROLES[role]) for role in roles]) == groups


def conversation(turns):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    older = [
        {"role": "user", "content": "Call it."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "done"},
    ]
    return [
        {"role": "system", "content": "Be brief."},
        *older * turns,
        {"role": "user", "content": say("ok")},
    ]


def count(server, messages):
    return server.http.post("/tokenize", json={"messages": messages}).json()["count"]


@pytest.mark.parametrize("turns", [30, 3000])
def test_truncation_drops_the_fewest_old_turns_and_says_so(short, turns):
    reply = chat(short, conversation(turns), max_tokens=20)
    kept = turns - reply.dropped["messages"] // 3
    assert (reply.choices[0].message.content, reply.dropped["messages"] % 3) == ("ok", 0)
    assert reply.usage.prompt_tokens == count(short, conversation(kept)) <= 380
    assert count(short, conversation(kept + 1)) > 380
    lost = count(short, conversation(turns)) - reply.usage.prompt_tokens
    assert reply.dropped["tokens"] == (lost if turns == 30 else None)
    assert chat_stream(short, conversation(turns), max_tokens=20)[-1].dropped == reply.dropped
    assert "dropped" not in chat(short, conversation(kept), max_tokens=20).model_extra


def test_one_message_that_is_too_long_is_refused_unless_the_context_slides(short):
    messages = [{"role": "user", "content": "x" * 1000 + say("ok")}]
    assert refused(short, messages=messages)["code"] == "context_length_exceeded"
    reply = chat(short, messages, model="sliding")
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == ("ok", 399)
    assert reply.dropped["tokens"] > count(short, messages) - 399


def test_a_text_prompt_loses_its_middle(short):
    reply = complete(short, "x" * 1000 + say("ok"), max_tokens=50)
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == ("ok", 350)
    assert reply.dropped == {"messages": 0, "tokens": 650 + len(say("ok"))}
    opening = say("ok") + "<|im_start|>assistant\n" * 500
    assert complete(short, [opening, "b"], max_tokens=50).choices[0].text == "ok"
    refused(short, "/v1/completions", prompt="x" * 1000, echo=True)


@pytest.mark.parametrize(("limit", "written"), [(1000, 1000), (None, 400)])
def test_a_sliding_reply_runs_to_its_limit(short, limit, written):
    reply = complete(short, "abc", model="sliding", max_tokens=limit, ignore_eos=True)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (written, "length")
    assert written - 400 < reply.dropped["tokens"] <= written - 200

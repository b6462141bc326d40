import json
import time
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseItemList
from pydantic import BaseModel

from gateway.chat.formats.generic import GENERIC
from tests.support.accounts import Holder, connect, ledger, new_key
from tests.support.responses import PATH, count, create, post, stream
from tests.support.scripted import say
from tests.support.server import on_one_backend, wait_for
from tests.support.wire import chat, error, strictly, user

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "name": "weather", "parameters": SCHEMA}
MCP = {"type": "mcp", "server_label": "a"}
CALLS = GENERIC.spell([("weather", {"city": "Rome"}), ("weather", {"city": "Oslo"})])


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]


@on_one_backend
def test_the_sdk_with_a_real_model(server):
    ask = {"model": "chat", "input": "What is the capital of France?", "temperature": 0}
    # Past the city, the draws are so close that rounding would change them.
    reply = server.client.responses.create(**ask, max_output_tokens=6)
    assert "Paris" in reply.output_text
    # Left to itself, the model may talk on until the limit.
    sentence = server.client.responses.create(**ask, max_output_tokens=30, extra_body={"stop": "."})
    assert ("Paris" in sentence.output_text, sentence.status) == (True, "completed")
    assert reply.usage.input_tokens == count(server, input=ask["input"])
    with server.client.responses.stream(**ask, extra_body={"stop": " Paris"}) as events:
        deltas = [each.delta for each in events if each.type == "response.output_text.delta"]
        assert "".join(deltas) == events.get_final_response().output_text
        assert "".join(deltas) + " Paris" == reply.output_text
    assert isinstance(
        server.client.responses.parse(**ask, text_format=Capital).output_parsed, Capital
    )


def test_a_stream_adds_each_item_before_its_deltas_and_ends_as_the_plain_reply(script):
    fields = {"input": say(f"<think>hm</think>\n\nLooking.\n{CALLS}"), "tools": [TOOL]}
    events = stream(script, **fields)
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    items, texts = [], []
    for event in events:
        if event.type == "response.output_item.added":
            items.append(event.item.id)
            texts.append("")
        elif hasattr(event, "item_id"):
            assert (event.item_id, event.output_index) == (items[-1], len(items) - 1)
            texts[-1] += getattr(event, "delta", "")
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    assert [item.id for item in output] == items
    assert texts == ["hm", "Looking.", '{"city": "Rome"}', '{"city": "Oslo"}']
    for each in (output, create(script, **fields).output):
        assert [item.type for item in each] == ["reasoning", "message", *["function_call"] * 2]
        assert [each[0].content[0].text, each[1].content[0].text, each[3].arguments] == [
            *texts[:2],
            texts[3],
        ]
    assert events[-1].response.usage.output_tokens_details.reasoning_tokens > 0


def test_items_make_the_prompt_that_the_same_chat_makes(script):
    call = {"name": "weather", "arguments": '{"city": "Rome"}'}
    items = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "input_text", "text": "Rome?"}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "So."}],
        },
        {"type": "function_call", "call_id": "c1", **call},
        {"type": "function_call_output", "call_id": "c1", "output": "Sunny"},
    ]
    messages = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        *user("Rome?"),
        {"role": "assistant", "content": "So.", "tool_calls": [{"id": "c1", "function": call}]},
        {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
    ]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    expected = chat(script, messages, tools=tools, max_tokens=1).usage.prompt_tokens
    usage = create(
        script, input=items, instructions="Be brief.", tools=[TOOL], max_output_tokens=1
    ).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (
        expected,
        expected - 1,
    )


def test_a_cut_reply_is_incomplete_and_logprobs_come_when_asked(script):
    fields = {"input": say("one two three"), "max_output_tokens": 2, "top_logprobs": 2}
    last = stream(script, **fields, include=["message.output_text.logprobs"])[-1]
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    [part] = last.response.output[0].content
    assert [(each.token, len(each.top_logprobs)) for each in part.logprobs] == [
        ("one", 2),
        (" two", 2),
    ]
    assert create(script, input=say("")).output[0].content[0].text == ""


def test_a_failure_in_a_stream_raises_in_the_sdk_and_a_silence_is_filled(script):
    assert [event.type for event in stream(script, input=say("a☹"))][-2:] == [
        "response.failed",
        "error",
    ]
    with pytest.raises(openai.APIError, match="fell over"):
        list(script.client.responses.create(model="chat", input=say("a☹"), stream=True))
    kinds = [event.type for event in stream(script, input=say("x", 0.5), max_output_tokens=1)]
    assert kinds.count("response.in_progress") > 1


def test_truncation_drops_old_turns_only_when_asked(script):
    turns = [*user("x" * 3000), {"role": "assistant", "content": "y" * 3000}, *user(say("ok"))]
    detail = error(post(script, input=turns), 400)
    assert (detail["code"], detail["param"]) == ("context_length_exceeded", "input")
    assert create(script, input=turns, truncation="auto").output_text == "ok"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "'web_search'"),
        ({"tools": [TOOL, {"type": "local_shell"}]}, "'local_shell'"),
        ({"tools": [TOOL, TOOL]}, "two named 'weather'"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [{}]}]}, "tools[0].tools[0].name"),
        ({"input": [{"type": "compaction", "encrypted_content": "gAAAA"}]}, "another kind"),
        ({"input": [{"type": "reasoning", "encrypted_content": "hearthgate.1.é"}]}, "damaged"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [MCP]}}, "'mcp'"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search'"),
        ({"tool_choice": {"type": "function", "name": "other"}, "tools": [TOOL]}, "'other'"),
        ({"background": True}, "background"),
        ({"input": user([{"type": "input_image", "image_url": "x"}])}, "only text"),
        ({"input": user([{"type": "input_file", "file_id": "x"}])}, "input_file"),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": [{"type": "function_call_output", "call_id": "c9", "output": ""}]}, "'c9'"),
        ({"input": []}, "`input`"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 5}}}}, "text.format"),
        ({"previous_response_id": "resp_1"}, "resp_1"),
        ({"temperature": 9}, "temperature"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(script, fields, named):
    assert named in error(post(script, **{"input": "Hi"} | fields), 400)["message"]


def test_a_stored_response_is_its_keys_alone_and_survives_a_restart(start, tmp_path):
    with start() as server:
        owner, other = new_key(server), new_key(server)
        first = create(owner, input=say("one"), instructions="Not carried on.", metadata={"a": "b"})
        second = create(owner, input=say("two"), previous_response_id=first.id)
        unstored = create(owner, input=say("x"), store=False)
        assert [row["route"] for row in ledger(tmp_path)] == [PATH] * 3
    with start() as server:
        owner, other = Holder(server, owner.secret), Holder(server, other.secret)
        assert strictly(Response, owner.http.get(f"{PATH}/{first.id}").json()) == first
        history = [*user(say("one")), {"role": "assistant", "content": "one"}, *user(say("two"))]
        assert second.usage.input_tokens == count(owner, input=history)
        referring = [history[0], {"id": first.output[0].id}, history[2]]
        assert second.usage.input_tokens == count(owner, input=referring)
        for method, path in (
            ("GET", first.id),
            ("DELETE", first.id),
            ("GET", f"{first.id}/input_items"),
        ):
            error(other.http.request(method, f"{PATH}/{path}"), 404)
        error(post(other, input="Hi", previous_response_id=first.id), 400)
        error(post(other, input=referring), 404)
        error(owner.http.get(f"{PATH}/{unstored.id}"), 404)

        owner.client.responses.delete(first.id)
        error(owner.http.get(f"{PATH}/{first.id}"), 404)
        strictly(ResponseItemList, owner.http.get(f"{PATH}/{second.id}/input_items").json())
        items = owner.client.responses.input_items.list(second.id, limit=2, order="asc")
        assert [item.content[0].text for item in items] == [each["content"] for each in history]


def test_a_conversation_that_truncates_sheds_its_old_turns_from_the_store(script):
    old = [
        each
        for _ in range(5)
        for each in (*user("x" * 10**6), {"role": "assistant", "content": "y"})
    ]
    turns = [{"role": "system", "content": "Stay."}, *old, *user(say("a"))]
    first = create(script, input=turns, truncation="auto", top_logprobs=1)
    second = create(script, input=say("b"), previous_response_id=first.id, truncation="auto")
    items = script.client.responses.input_items.list(second.id, order="asc").data
    assert [item.role for item in items] == ["system", *["user", "assistant"] * 5, "user"]
    assert items[-2].content[0].logprobs is None


def test_responses_expire_and_a_setting_stores_none(start, tmp_path):
    with start("retention_days = 0.00002") as server:
        holder = new_key(server)
        made = create(holder, input=say("a"))
        time.sleep(2)
        error(holder.http.get(f"{PATH}/{made.id}"), 404)
    with start("store_responses = false") as server, connect(tmp_path) as store:
        holder = new_key(server)
        made = post(holder, input=say("a")).json()
        assert made["store"] is False
        assert (
            "stores no"
            in error(post(holder, input="b", previous_response_id=made["id"]), 400)["message"]
        )
        wait_for(lambda: not store.execute("SELECT id FROM responses").fetchall())


def test_an_agent_is_told_what_its_tool_returned(script):
    """What a small model cannot do: choose to call, and then choose to answer."""
    import agents

    @agents.function_tool
    def weather(city: str) -> str:
        return say(json.dumps({"city": city}))

    client = openai.AsyncOpenAI(base_url=script.base_url, api_key="any")
    model = agents.OpenAIResponsesModel("chat", client)
    agent = agents.Agent("guide", tools=[weather], output_type=Capital, model=model)
    result = agents.Runner.run_sync(agent, say(GENERIC.spell([("weather", {"city": "Rome"})])))
    assert result.final_output == Capital(city="Rome")

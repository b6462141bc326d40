"""Anthropic's Messages API, through its SDK, on the scripted model."""

import json
import re
from itertools import groupby

import anthropic
import pytest
from anthropic.types import ModelInfo
from pydantic import BaseModel

from gateway.chat.formats.generic import GENERIC
from tests.support.accounts import ADMIN, ledger, new_key
from tests.support.messages import WEATHER, body, client_of, create, failure, prompt_tokens
from tests.support.scripted import say
from tests.support.wire import error, strictly, user

SEARCH = {"type": "web_search_20250305", "name": "web_search"}
THINKS = "<think>Hm, ☃.</think>\n\nYes."


def calls(*cities):
    return GENERIC.spell([("weather", {"city": city}) for city in cities])


@pytest.fixture(scope="module")
def client(script):
    return client_of(script)


def test_a_reply_and_its_cache_counts(client):
    system = "A system prompt of this test's own. " * 5
    first, second = (create(client, "one two", system=system) for _ in range(2))
    assert ([each.text for each in first.content], first.stop_reason) == (["one two"], "end_turn")
    total = client.messages.count_tokens(
        model="chat", system=system, messages=body("one two")["messages"]
    )
    assert prompt_tokens(first.usage) == prompt_tokens(second.usage) == total.input_tokens
    assert first.usage.input_tokens > 150
    assert second.usage.input_tokens == 1


def test_a_stream_has_its_events_in_order_and_pings_in_a_silence(script):
    fields = body(messages=user(say("one two", 0.25)), stream=True)
    text = script.http.post("/v1/messages?beta=true", json=fields).text
    events = [
        (name, json.loads(data)) for name, data in re.findall("event: (.*)\ndata: (.*)", text)
    ]
    assert all(name == data["type"] for name, data in events)
    assert ("ping", {"type": "ping"}) in events
    assert [name for name, _ in groupby(name for name, _ in events if name != "ping")] == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    last = events[-2][1]["usage"]
    whole = last["input_tokens"] + last["cache_read_input_tokens"]
    assert events[0][1]["message"]["usage"]["input_tokens"] == whole


def test_why_a_reply_stopped(client):
    stopped = create(client, "one twoSTOP now", stop_sequences=["END", "TOP", ""])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "TOP")
    assert stopped.content[0].text == "one twoS"
    assert create(client, "one two", max_tokens=1).stop_reason == "max_tokens"
    assert create(client, "").content == []


def test_a_limit_beyond_the_context_is_taken_and_the_context_ends_the_reply(client):
    assert create(client, max_tokens=32000).stop_reason == "end_turn"
    full = create(client, "x" * 40, system="s" * 3950, max_tokens=32000)
    assert full.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_in_the_words_that_claude_code_compacts_on(client, stream):
    counted = {"model": "chat", "messages": user("x" * 5000)}
    tokens = client.messages.count_tokens(**counted).input_tokens
    wording = f"prompt is too long: {tokens} tokens > 4096 maximum"
    assert failure(client, stream=stream, **counted) == (400, "invalid_request_error", wording)
    just_full = user("x" * (4096 - (tokens - 5000)))
    assert failure(client, messages=just_full)[2].endswith("4096 tokens > 4095 maximum")
    uncounted = failure(client, messages=user("x" * 300_000))[2]
    assert re.fullmatch(r"prompt is too long: \d+ tokens > 4096 maximum", uncounted)


def test_calls_come_as_blocks_and_their_results_go_back(client):
    message = create(client, "Looking.\n" + calls("Oslo", "Rome"), tools=[WEATHER])
    text, *uses = message.content
    assert (text.text.strip(), message.stop_reason) == ("Looking.", "tool_use")
    assert [(each.name, each.input) for each in uses] == [
        ("weather", {"city": "Oslo"}),
        ("weather", {"city": "Rome"}),
    ]
    results = [{"type": "tool_result", "tool_use_id": u.id, "content": say("Wet.")} for u in uses]
    history = [*user("Weather?"), message.to_param(), *user(results)]
    assert create(client, messages=history, tools=[WEATHER]).content[0].text == "Wet."


def test_tool_choice_is_enforced(client):
    def kinds(reply, **choice):
        message = create(client, reply, tools=[WEATHER], tool_choice=choice)
        return [each.type for each in message.content]

    assert kinds(calls("A", "B"), type="any") == ["tool_use"] * 2
    assert kinds(calls("A", "B"), type="any", disable_parallel_tool_use=True) == ["tool_use"]
    assert kinds(calls("A", "B"), type="tool", name="weather") == ["tool_use"]
    assert "tool_use" not in kinds(calls("A"), type="none")


def test_a_call_that_is_cut_short_says_so(client):
    cut = create(client, calls("Oslo"), tools=[WEATHER], max_tokens=calls("Oslo").index("slo"))
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_a_servers_tool_is_left_out_unless_it_is_forced(client):
    raw = client.messages.with_raw_response.create(**body(tools=[SEARCH, WEATHER]))
    assert raw.headers["x-omitted-tools"] == SEARCH["type"]
    for choice in ({"type": "any"}, {"type": "tool", "name": "web_search"}):
        status, _, message = failure(client, tools=[SEARCH], tool_choice=choice)
        assert (status, SEARCH["type"] in message) == (400, True)


def test_a_thought_is_shown_omitted_or_dropped_as_asked(client):
    thought, text = create(client, THINKS, thinking={"type": "adaptive"}).content
    assert (thought.thinking, text.text, bool(thought.signature)) == ("Hm, ☃.", "Yes.", True)
    hidden = create(client, THINKS, thinking={"type": "adaptive", "display": "omitted"})
    assert hidden.content[0].thinking == ""
    assert hidden.usage.output_tokens_details.thinking_tokens > 0
    assert [each.text for each in create(client, THINKS).content] == ["Yes."]
    cut = create(client, THINKS, thinking={"type": "enabled", "budget_tokens": 2})
    assert cut.content[0].thinking == "Hm"


def test_a_last_turn_of_the_assistants_is_continued(client):
    messages = [*user(say("Roses are red.")), {"role": "assistant", "content": "Roses are"}]
    assert create(client, messages=messages).content[0].text == " red."


def test_structured_output_is_enforced(client):
    class Count(BaseModel):
        n: int

    parsed = client.messages.parse(**body('{"n": 3} and prose'), output_format=Count)
    assert parsed.parsed_output == Count(n=3)


def test_unknown_betas_and_fields_are_ignored(client):
    extra = {"context_management": {"edits": [{"type": "new"}]}, "later": 1, "system": None}
    message = client.beta.messages.create(**body(), betas=["unheard-of"], extra_body=extra)
    assert message.content[0].text == "ok"


def test_errors_have_anthropics_types(client):
    assert failure(client, model="nobody")[:2] == (404, "not_found_error")
    assert failure(client, "☹")[:2] == (500, "api_error")
    assert failure(client, max_tokens=None) == (
        *(400, "invalid_request_error"),
        "`max_tokens`: Field required.",
    )
    with pytest.raises(anthropic.NotFoundError) as caught:
        client.messages.batches.list()
    assert caught.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.APIStatusError, match="the device fell over"):
        list(client.messages.create(**body("one☹"), stream=True))


def test_keys_limits_and_the_ledger_hold(team):
    holder = new_key(team, rpm=2)
    assert failure(client_of(team, "wrong"))[:2] == (401, "authentication_error")
    message = client_of(team, holder.secret).messages.create(**body(metadata={"user_id": "ada"}))
    bearing = anthropic.Anthropic(base_url=team.origin, auth_token=holder.secret, max_retries=0)
    bearing.messages.count_tokens(model="chat", messages=user("Hi"))
    assert failure(bearing)[:2] == (429, "rate_limit_error")
    [row] = ledger(team.folder, key_id=holder.id)
    assert (row["route"], row["end_user"]) == ("/v1/messages", "ada")
    assert row["prompt_tokens"] == prompt_tokens(message.usage)


def test_each_sdk_gets_the_model_list_in_its_own_shape(team):
    client = client_of(team, ADMIN)
    names = ["script", "chat", "other", "big"]
    assert [each.id for each in client.models.list(limit=3)] == names
    assert [each.id for each in client.models.list(limit=1, before_id="other")] == names[1::-1]
    raw = client.models.with_raw_response.retrieve("big")
    assert strictly(ModelInfo, json.loads(raw.http_response.content)).max_input_tokens == 4096
    limited = new_key(team, models=["other"])
    assert [each.id for each in client_of(team, limited.secret).models.list()] == names[2:]
    assert limited.http.get("/v1/models").json()["object"] == "list"
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
        client_of(team, "wrong").models.list()
    # A route that only OpenAI has stays OpenAI's.
    error(team.http.post("/v1/embeddings", headers={"anthropic-version": "2023-06-01"}), 401)


def test_the_limits_on_messages_and_blocks_are_those_of_chat(client):
    for messages in (user("") * 10_001, user([{"type": "text", "text": ""}] * 10_001)):
        status, _, message = failure(client, messages=messages)
        assert (status, "at most 10000" in message) == (400, True)


def test_a_base_url_that_ends_in_v1_is_told_so(script):
    mistaken = anthropic.Anthropic(base_url=script.base_url, api_key="any")
    assert "not for Anthropic's" in failure(mistaken)[2]

import openai
import pytest

from tests.support.scripted import say
from tests.support.wire import chat, chat_stream, complete_stream, joined, refused, user


@pytest.mark.parametrize(
    ("reply", "stop", "expected"),
    [
        ("one two three", "wo th", "one t"),
        ("oneSTOP now", ["never", "TOP"], "oneS"),
        ("one two", "two three", "one two"),
        ("one twice two", ["two!", " tw1"], "one twice two"),
        ("café ☕ later", "☕", "café "),
        ("one", "", "one"),
    ],
)
def test_no_part_of_a_stop_is_sent_and_held_text_is_flushed(script, reply, stop, expected):
    [choice] = chat(script, say(reply), stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    assert joined(chat_stream(script, say(reply), stop=stop)) == expected


def test_held_text_is_flushed_at_the_token_limit(script):
    chunks = chat_stream(script, say("one two three"), stop=" two three", max_tokens=2)
    assert (joined(chunks), chunks[-1].choices[0].finish_reason) == ("one two", "length")


def test_stop_token_ids_and_ignore_eos(script):
    assert chat(script, say("abc"), stop_token_ids=[ord("b")]).choices[0].message.content == "a"
    reply = chat(script, say("a"), ignore_eos=True, max_tokens=5)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("a", 5)


def test_a_character_split_across_tokens_arrives_whole_with_raw_bytes(script):
    text = "é🦔\u2028中"
    chunks = chat_stream(script, say(text), logprobs=True)
    choices = [chunk.choices[0] for chunk in chunks]
    assert [c.delta.content for c in choices if c.delta.content] == list(text)
    entries = [entry for c in choices if c.logprobs for entry in c.logprobs.content]
    assert [entry.bytes for entry in entries] == [[byte] for byte in text.encode()]
    assert entries == chat(script, say(text), logprobs=True).choices[0].logprobs.content


def test_half_a_character_at_the_limit_is_dropped(script):
    assert chat(script, say("a🦔"), max_tokens=3).choices[0].message.content == "a"


def test_logprobs_leave_out_the_stop(script):
    [choice] = chat(script, say("one twoEND"), stop="END", logprobs=True).choices
    assert [entry.token for entry in choice.logprobs.content] == ["one", " two"]


@pytest.mark.parametrize(("fault", "cause"), [("☹", "fell over"), ("☢", "not numbers")])
def test_a_failure_after_the_headers_is_an_error_event(script, fault, cause):
    stream = script.client.chat.completions.create(
        model="chat", messages=user(say(f"one{fault}")), stream=True
    )
    received = []
    with pytest.raises(openai.APIError, match=cause):
        received.extend(stream)
    assert joined(received) == "one"
    assert script.record(stream.response.headers["x-request-id"])["outcome"] == "failed"
    assert cause in refused(script, status=500, messages=user(say(fault)))["message"]
    assert chat(script, say("fine")).choices[0].message.content == "fine"


def test_a_long_wait_is_filled_with_empty_deltas(script):
    _, *waiting, first, _ = chat_stream(script, say("x", delay=0.5), max_tokens=1)
    assert waiting
    assert all(chunk.choices[0].delta.to_dict() == {} for chunk in waiting)
    assert first.choices[0].delta.content == "x"
    texts = [c.choices[0].text for c in complete_stream(script, say("x", delay=0.5), max_tokens=1)]
    assert (texts[0], "".join(texts)) == ("", "x")

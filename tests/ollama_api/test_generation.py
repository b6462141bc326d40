import json
import math

import ollama
import pytest

from gateway.apis.ollama import history
from gateway.apis.ollama.decode import decode_chat
from gateway.chat.conversation import Message, Reasoning, Text
from gateway.chat.formats.generic import GENERIC
from gateway.errors import GatewayError, validated
from schemas.ollama.common import ModelRequest
from schemas.ollama.generation import OllamaChatRequest
from tests.support.accounts import ledger, new_key
from tests.support.ollama_clients import lines, post, refusal, sdk, whole
from tests.support.scripted import say
from tests.support.wire import chat, complete, user

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
CALLS = [("weather", {"city": "Rome"}), ("clock", {})]
# With no script, the reply is a hash of the whole prompt, so equal replies mean equal prompts.
SHORT = {"num_predict": 8}


def decoded(**fields):
    body = {"model": "m", "messages": user("Hi")} | fields
    return decode_chat(validated(OllamaChatRequest, body))


def called(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or []]


def test_a_chat_streams_by_default_and_ends_with_its_totals(script):
    *pieces, last = lines(post(script, "chat", messages=user(say("é\u2028 two", 0.01))))
    assert "".join(each["message"]["content"] for each in pieces) == "é\u2028 two"
    assert all(set(each) == {"model", "created_at", "message", "done"} for each in pieces)
    assert not any(each["done"] for each in pieces)
    assert last["message"] == {"role": "assistant", "content": ""}
    usage = chat(script, say("é\u2028 two", 0.01)).usage
    assert (last["model"], last["done"], last["done_reason"]) == ("chat", True, "stop")
    assert last["prompt_eval_count"] == usage.prompt_tokens
    assert last["eval_count"] == usage.completion_tokens
    parts = [last[f"{name}_duration"] for name in ("load", "prompt_eval", "eval")]
    assert 6 * 10**7 <= parts[2] < sum(parts) <= last["total_duration"]


def test_a_silence_is_filled_with_lines_that_the_sdk_reads(script):
    replies = list(sdk(script).generate("chat", say("one", 0.3), stream=True))
    assert any(not each.response and not each.done for each in replies)
    assert "".join(each.response for each in replies) == "one"


def test_a_failure_is_a_status_before_the_stream_and_a_line_in_it(script):
    with pytest.raises(ollama.ResponseError, match=r"not found.*Use one of: script") as raised:
        list(sdk(script).chat("llama3:latest", user("Hi"), stream=True))
    assert raised.value.status_code == 404
    *_, last = lines(post(script, "chat", messages=user(say("one☹"))))
    assert last == {"error": "The request failed: the device fell over."}
    assert "fell over" in refusal(post(script, "generate", prompt=say("☹"), stream=False), 500)


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("chat", {"messages": [{"role": "user", "images": ["aGk="]}]}, "`messages[0].images[0]`"),
        ("chat", {"messages": [{"role": "narrator"}]}, "`messages[0].role`"),
        ("generate", {"images": ["aGk="]}, "reads only text"),
        ("generate", {"images": ["aGk="], "suffix": "x"}, "`images` do not go with `suffix`"),
        ("generate", {"format": "yaml"}, '"json" or a JSON Schema'),
        ("generate", {"format": {"type": "nothing"}}, "`format"),
        ("generate", {"think": "hard"}, "`think`"),
        ("generate", {"keep_alive": "5 minutes"}, "`keep_alive`"),
        ("generate", {"options": {"typical_p": 0.5}}, "`options.typical_p`"),
        ("generate", {"options": {"repeat_penalty": -1}}, "`repeat_penalty`"),
        ("generate", {"template": "[INST] {{ .Prompt }}"}, "Go templates"),
        ("generate", {"raw": True, "system": "Be brief."}, "`system`"),
        ("generate", {"context": [128006, 882, 128007]}, "`context` is not one"),
        ("generate", {"context": [-1]}, "`context` is not one"),
        ("generate", {"prompt": "x" * 5000}, "`prompt` has 50"),
        ("embed", {"input": [1]}, "a list of strings"),
        ("embed", {"input": "Hi"}, "serves"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(script, path, fields, words):
    assert words in refusal(post(script, path, **{"prompt": "Hi"} | fields))


def test_options_reach_the_model(script):
    def reply(**options):
        said = sdk(script).chat("chat", user(say("one two three")), options=options)
        return said.message.content, said.done_reason

    assert reply(num_predict=2) == ("one two", "length")
    assert reply(stop=[" three"]) == ("one two", "stop")
    ignored = {"num_ctx": 8.0, "mirostat": 1, "num_gpu": 0, "typical_p": 1.0, "seed": -1}
    assert reply(num_predict=-2, **ignored) == ("one two three", "stop")
    same = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "presence_penalty": 1}
    settings = decoded(options=same | {"repeat_penalty": 1.2, "seed": 3}).settings
    assert (settings.sampling, settings.seed) == (same | {"repetition_penalty": 1.2}, 3)
    without = decoded(options={"repeat_penalty": 1.2, "repeat_last_n": 0}).settings
    assert without.sampling["repetition_penalty"] == 1


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *((0, 0), ("0", 0), ("0s", 0), (90.5, 90.5), ("300", 300), ("300.0s", 300), ("", None)),
        *(("1h30m", 5400), ("1.5h", 5400), ("250ms", 0.25), ("5m0s", 300), (None, None)),
        *((each, math.inf) for each in (-1, "-1", "-1s", "-1m", "2562047h47m16.8s", 10**400)),
    ],
)
def test_each_form_of_keep_alive(given, seconds):
    assert validated(ModelRequest, {"model": "m", "keep_alive": given}).keep_alive == seconds


@pytest.mark.parametrize("given", ["1d", "m", "1h30", True, [5], "1" * 100 + "x"])
def test_a_keep_alive_that_is_no_duration_is_refused(given):
    with pytest.raises(GatewayError, match="`keep_alive`"):
        validated(ModelRequest, {"model": "m", "keep_alive": given})


def test_what_go_and_other_clients_send_is_read_as_ollama_reads_it(script):
    body = {"Model": "chat", "Prompt": say("ok"), "Stream": False, "format": "", "options": None}
    body |= {"suffix": "", "system": "", "template": "", "images": None, "context": []}
    assert script.http.post("/api/generate", json=body).json()["response"] == "ok"
    thought, answer = {"role": "thinking", "content": "Hm."}, {"role": "Assistant", "content": "A"}
    conversation = decoded(
        messages=[*user("Q"), thought, answer, *user("Q"), {"role": "assistant"}]
    )
    assert conversation.messages[1] == Message("assistant", [Reasoning("Hm."), Text("A")])
    assert (len(conversation.messages), conversation.continue_last) == (3, False)


@pytest.mark.parametrize(
    ("think", "effort"), [(None, None), (True, "medium"), (False, "none"), ("high", "high")]
)
def test_think_is_a_level_of_effort(think, effort):
    assert decoded(think=think).reasoning_effort == effort


def test_a_thought_comes_apart_from_the_answer(script):
    prompt = say("<think>one two</think>\n\nYes.")
    said = sdk(script).chat("chat", user(prompt), think=True).message
    assert (said.thinking, said.content) == ("one two", "Yes.")
    pieces = list(sdk(script).generate("chat", prompt, stream=True))
    assert "".join(each.thinking or "" for each in pieces) == "one two"
    assert "".join(each.response for each in pieces) == "Yes."


def test_the_assistants_last_message_is_continued(script):
    messages = [*user(say("one two three")), {"role": "assistant", "content": "one"}]
    assert sdk(script).chat("chat", messages).message.content == " two three"


@pytest.mark.parametrize("raw", [False, True])
def test_format_holds_the_reply(script, raw):
    schema = {"properties": {"n": {"const": 7}}, "required": ["n"], "additionalProperties": False}
    reply = sdk(script).generate("chat", say("No."), format=schema | {"type": "object"}, raw=raw)
    assert json.loads(reply.response) == {"n": 7}
    reply = sdk(script).generate("chat", say('{"a": 1} and more'), format="json", raw=raw)
    assert json.loads(reply.response) == {"a": 1}


def test_calls_come_whole_with_objects_as_arguments(script):
    messages = user(say(GENERIC.spell(CALLS)))
    reply = sdk(script).chat("chat", messages, tools=TOOLS)
    assert (called(reply.message), reply.message.content, reply.done_reason) == (CALLS, "", "stop")
    streamed = lines(post(script, "chat", messages=messages, tools=TOOLS))
    calls = [call for each in streamed for call in each["message"].get("tool_calls", [])]
    assert [tuple(call["function"].values()) for call in calls] == [
        (at, *call) for at, call in enumerate(CALLS)
    ]
    assert len({call["id"] for call in calls}) == 2


def test_tools_as_the_sdk_and_go_describe_them(script):
    def add(a: int | str, b: list[int] | None = None):
        """The SDK gives `a` the type "integer, string"."""

    empty = {"type": "", "properties": None}
    body = {"tools": [{"type": "", "function": {"name": "clock", "parameters": empty}}]}
    reply = whole(script, "chat", messages=user(say(GENERIC.spell(CALLS[1:]))), **body)
    assert reply["message"]["tool_calls"][0]["function"]["name"] == "clock"
    calls = [("add", {"a": 1, "b": [2]})]
    reply = sdk(script).chat("chat", user(say(GENERIC.spell(calls))), tools=[add])
    assert called(reply.message) == calls


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_short_is_not_offered(script, stream):
    def reply(calls, **options):
        messages = user(say(GENERIC.spell(calls)))
        said = sdk(script).chat("chat", messages, tools=TOOLS, options=options, stream=stream)
        said = list(said) if stream else [said]
        text = "".join(each.message.content for each in said)
        return [call for each in said for call in called(each.message)], text, said[-1].done_reason

    limit = GENERIC.spell(CALLS[::-1]).index("Rome")
    assert reply(CALLS[::-1], num_predict=limit) == ([CALLS[1]], "", "length")
    assert reply(CALLS, stop=["ome"]) == ([], 'weather {"city": "R', "stop")


def test_results_with_no_id_or_name_make_the_prompt_that_ids_would(script):
    calls = [{"function": {"name": name, "arguments": given}} for name, given in CALLS]
    results = [{"role": "tool", "content": text} for text in ("Sunny", "Noon")]
    ours = [*user("Q"), {"role": "assistant", "tool_calls": calls}, *results]
    named = [call | {"id": f"c{at}"} for at, call in enumerate(calls)]
    theirs = [*user("Q"), {"role": "assistant", "tool_calls": named}]
    theirs += [result | {"tool_call_id": f"c{at}"} for at, result in enumerate(results)]
    said = sdk(script).chat("chat", ours, options=SHORT).message.content
    assert said == chat(script, theirs, max_tokens=8).choices[0].message.content


def test_generate_is_a_chat_unless_it_is_raw_or_has_a_suffix(script):
    def reply(prompt="Hi", **fields):
        return sdk(script).generate("chat", prompt, options=SHORT, **fields).response

    def text(prompt="Hi", **fields):
        return complete(script, prompt, max_tokens=8, **fields).choices[0].text

    messages = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    expected = chat(script, messages, max_tokens=8).choices[0].message.content
    assert reply(system="Be brief.") == expected
    assert reply(raw=True) == reply(template="{{ .Prompt }}") == text() != reply()
    assert reply(suffix="!") == reply(suffix="!", raw=True) == text(suffix="!") != text()
    assert reply("", suffix="!") == text("", suffix="!")


def test_context_carries_the_conversation_on(script):
    client = sdk(script)
    *pieces, first = client.generate("chat", "Hi 🙂", system="Sé", options=SHORT, stream=True)
    second = client.generate("chat", "More", context=first.context, options=SHORT)
    answer = {"role": "assistant", "content": "".join(each.response for each in pieces)}
    messages = [{"role": "system", "content": "Sé"}, *user("Hi 🙂"), answer, *user("More")]
    assert second.response == chat(script, messages, max_tokens=8).choices[0].message.content
    assert history.unpack(second.context)[1][-1] == Message("assistant", [Text(second.response)])
    assert max(second.context) < 2**31


def test_context_loses_the_turns_that_were_dropped(script):
    old = [Message("user", [Text("x" * 5000)]), Message("assistant", [Text("Yes.")])]
    context = history.pack([Message("system", [Text("Sé")]), *old], 0)
    reply = whole(script, "generate", prompt=say("ok"), context=context, truncate=True)
    instructions, turns = history.unpack(reply["context"])
    assert (instructions, [each.text for each in turns]) == ("Sé", [say("ok"), "ok"])


def test_logprobs_are_those_of_the_chat_route(script):
    fields = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 2}
    expected = chat(script, max_tokens=8, **fields).choices[0].logprobs.content
    plain = whole(script, "chat", options=SHORT, **fields)["logprobs"]
    streamed = lines(post(script, "chat", options=SHORT, **fields))
    assert plain == [score for each in streamed for score in each.get("logprobs", [])]
    assert [(each["bytes"], each["logprob"], len(each["top_logprobs"])) for each in plain] == [
        (each.bytes, each.logprob, 2) for each in expected
    ]


def test_turns_are_dropped_only_when_asked_and_the_reply_says_so(script):
    old = [*user("x" * 5000), {"role": "assistant", "content": "Yes."}]
    fields = {"messages": [*old, *user(say("ok"))], "options": {"num_ctx": 8192}}
    assert "context window of 4096" in refusal(post(script, "chat", **fields))
    reply = whole(script, "chat", truncate=True, **fields)
    assert (reply["message"]["content"], reply["dropped"]["messages"]) == ("ok", 2)


def test_keys_limits_and_the_ledger_apply(team):
    holder = new_key(team, models=["script"], rpm=2)
    client = sdk(team, holder.secret)
    assert "key" in refusal(post(team, "chat", messages=user("Hi")), 401)
    assert "may not use it" in refusal(post(holder, "generate", model="other:latest"), 404)
    assert "may not use it" in refusal(post(holder, "show", model="other"), 404)
    assert [each.model for each in client.list().models] == ["script:latest", "chat:latest"]
    assert [each.model for each in client.ps().models] == ["script:latest"]
    replies = [client.chat("chat:latest", user(say("one"))), client.generate("chat", say("ok"))]
    assert "minute" in refusal(post(holder, "generate", prompt="Hi"), 429)
    rows = ledger(team.folder, key_id=holder.id, model="script")
    assert [(row["route"], row["prompt_tokens"], row["completion_tokens"]) for row in rows] == [
        (route, reply.prompt_eval_count, reply.eval_count)
        for route, reply in zip(("/api/chat", "/api/generate"), replies, strict=True)
    ]


@pytest.mark.heavy
def test_langchain_reads_calls_and_thoughts(script):
    from langchain_ollama import ChatOllama

    model = ChatOllama(model="chat", base_url=script.origin, reasoning=True)
    reply = model.bind_tools(TOOLS).invoke(say(GENERIC.spell(CALLS)))
    assert [(call["name"], call["args"]) for call in reply.tool_calls] == CALLS
    reply = model.invoke(say("<think>one</think>\n\nYes.", 0.02))
    assert (reply.additional_kwargs["reasoning_content"], reply.content) == ("one", "Yes.")


def test_the_limits_on_messages_and_calls_are_those_of_chat():
    calls = [{"function": {"name": "clock"}}] * 10_001
    for messages in (user("") * 10_001, [{"role": "assistant", "tool_calls": calls}]):
        with pytest.raises(GatewayError, match="at most 10000"):
            decoded(messages=messages)


def test_an_unknown_route_and_a_wrong_method_get_ollamas_error(script):
    assert "no route" in refusal(post(script, "status"), 404)
    assert "Use POST" in refusal(script.http.get("/api/chat"), 405)

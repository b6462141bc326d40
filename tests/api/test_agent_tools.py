"""What coding agents ask of Responses: namespaces, custom tools, searches and compaction."""

import json
import re

import openai
import pytest
from openai.types.responses import CompactedResponse, ResponseItemList

from gateway.apis.openai.responses.items import unseal
from gateway.chat.formats.generic import GENERIC
from tests.support.patches import FORMAT, PATCH
from tests.support.responses import PATH, count, create, post, stream
from tests.support.scripted import say
from tests.support.server import on_one_backend
from tests.support.wire import chat, error, strictly, user

LOOK = {"type": "function", "name": "look", "parameters": {"type": "object", "properties": {}}}
FILES = {"type": "namespace", "name": "files", "description": "On the disk.", "tools": [LOOK]}
EDIT = {"type": "custom", "name": "edit", "format": {"type": "grammar", **FORMAT}}
CHAT_EDIT = {
    "type": "custom",
    "custom": {"name": "edit", "format": {"type": "grammar", "grammar": FORMAT}},
}
SEARCH = {"type": "tool_search", "execution": "client"}


def calling(name, **arguments):
    return say(GENERIC.spell([(name, arguments)]))


def replayed(response):
    return [item.to_dict() for item in response.output]


def assert_goes_on_from(response, earlier):
    """The cache gives only a prefix, so the new prompt has the old one and its reply in it."""
    assert response.usage.input_tokens_details.cached_tokens >= earlier.usage.total_tokens - 1


def test_an_offered_hosted_tool_is_left_out_and_a_header_says_so(script):
    hosted = [{"type": "web_search"}, {"type": "mcp", "authorization": "secret"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [hosted[0], LOOK]}
    for streams in (True, False):
        fields = {"input": say("ok"), "stream": streams, "tool_choice": choice}
        reply = post(script, tools=[*hosted, LOOK], **fields)
        assert reply.headers["x-omitted-tools"] == "mcp, web_search"
        assert "secret" not in reply.text
    assert reply.json()["usage"]["input_tokens"] == count(script, input=say("ok"), tools=[LOOK])
    assert "x-omitted-tools" not in post(script, input=say("ok"), tools=[LOOK]).headers


def test_a_call_into_a_namespace_has_both_names_and_is_replayed_as_written(script):
    asked, tools = user(calling("files__look")), [LOOK, FILES]
    events = stream(script, input=asked, tools=tools)
    first = events[-1].response
    [call] = first.output
    assert (call.namespace, call.name) == ("files", "look")
    assert [e.name for e in events if e.type.endswith("arguments.done")] == ["look"]
    picture = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 10**5}
    parts = [picture, {"type": "input_text", "text": calling("look")}]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": parts}
    second = create(script, input=[*asked, *replayed(first), result], tools=tools)
    assert (second.output[0].namespace, second.output[0].name) == (None, "look")
    assert_goes_on_from(second, first)
    stored = script.client.responses.input_items.list(second.id).data[0]
    assert stored.output[0].image_url == picture["image_url"]
    forced = {"type": "function", "name": "look"}
    reply = create(script, input=calling("files__look"), tools=[FILES], tool_choice=forced)
    assert reply.output[0].namespace == "files"


def test_a_custom_call_streams_its_text_and_is_stored_and_replayed(script):
    events = stream(script, input=calling("edit", input=PATCH), tools=[EDIT])
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    [done] = [e.input for e in events if e.type == "response.custom_tool_call_input.done"]
    first = events[-1].response
    [call] = first.output
    assert (call.type, call.input, done, "".join(deltas)) == ("custom_tool_call", *[PATCH] * 3)
    assert len(deltas) > 1
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": say("ok")}
    second = create(script, input=[result], previous_response_id=first.id, tools=[EDIT])
    assert second.output_text == "ok"
    assert_goes_on_from(second, first)
    items = strictly(ResponseItemList, script.http.get(f"{PATH}/{second.id}/input_items").json())
    assert items.data[1].input == PATCH


def test_custom_tools_in_a_chat(script):
    asked = user(say(GENERIC.spell([("edit", {"input": PATCH}), ("note", {"input": 'a "b"'})])))
    tools = [CHAT_EDIT, {"type": "custom", "custom": {"name": "note"}}]
    first = chat(script, asked, tools=tools)
    message = first.choices[0].message
    assert [call.custom.input for call in message.tool_calls] == [PATCH, 'a "b"']
    texts = {}
    for chunk in script.client.chat.completions.create(
        model="chat", messages=asked, tools=tools, stream=True
    ):
        for call in chunk.choices[0].delta.tool_calls or []:
            assert ("name" in call.custom) == (call.type == "custom") == (call.index not in texts)
            texts[call.index] = texts.get(call.index, "") + call.custom["input"]
    assert texts == {0: PATCH, 1: 'a "b"'}
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": say("ok")}
        for call in message.tool_calls
    ]
    usage = chat(script, [*asked, message.to_dict(), *results], tools=tools).usage
    assert usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@on_one_backend
def test_a_real_model_is_held_to_a_custom_tools_grammar(server):
    pattern = r'move "[a-z]{1,5}"\n\d{1,3} steps'
    form = {"type": "grammar", "syntax": "regex", "definition": pattern}
    reply = server.client.responses.create(
        model="chat",
        input="Write a poem.",
        tools=[{"type": "custom", "name": "walk", "format": form}],
        tool_choice={"type": "custom", "name": "walk"},
        temperature=0,
    )
    assert re.fullmatch(pattern, reply.output[0].input)


def test_a_bad_grammar_names_its_tool(script):
    broken = EDIT | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: x"}}
    tools = [{"type": "web_search"}, FILES | {"tools": [LOOK, broken]}]
    detail = error(post(script, input="Hi", tools=tools, stream=True), 400)
    assert (detail["code"], detail["param"]) == ("invalid_grammar", "tools[1].tools[1]")


def test_a_tool_that_a_search_found_can_be_called_and_the_prompt_keeps_its_start(script):
    hidden = LOOK | {"name": "hidden", "defer_loading": True}
    asked, tools = user(calling("tool_search", query="files")), [SEARCH, hidden]
    assert count(script, input=asked, tools=tools) == count(script, input=asked, tools=[SEARCH])
    first = stream(script, input=asked, tools=tools)[-1].response
    [call] = first.output
    assert (call.type, call.execution) == ("tool_search_call", "client")
    assert call.arguments == {"query": "files"}
    # The script is in the description, so the model is seen to be shown that.
    found = FILES | {"tools": [LOOK | {"description": calling("files__look")}]}
    result = {"type": "tool_search_output", "call_id": call.call_id, "tools": [found]}
    for fields in (
        {"input": [*asked, *replayed(first), result]},
        {"input": [result], "previous_response_id": first.id},
    ):
        second = create(script, tools=tools, **fields)
        assert (second.output[0].namespace, second.output[0].name) == ("files", "look")
        assert_goes_on_from(second, first)
    # With no search to find it, a tool cannot wait.
    assert create(script, input=calling("hidden"), tools=[hidden]).output[0].name == "hidden"


def test_a_grammar_is_not_ignored_for_want_of_its_type(script):
    for form in (FORMAT, {"type": "text", **FORMAT}):
        detail = error(post(script, input="Hi", tools=[EDIT | {"format": form}]), 400)
        assert detail["param"] == "tools[0].format.type"


def test_tools_may_come_in_an_item(script):
    item = {"type": "additional_tools", "role": "developer", "tools": [FILES]}
    assert create(script, input=[item, *user(calling("files__look"))]).output[0].name == "look"


def test_a_thought_comes_back_from_its_encrypted_content_alone(script):
    fields = {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    asked = user(say("<think>hé</think>\n\nYes."))
    events = stream(script, input=asked, store=False, **fields)
    thought, answer = replayed(events[-1].response)
    assert [e.delta for e in events if e.type == "response.reasoning_summary_text.delta"] == ["hé"]
    assert thought["summary"][0]["text"] == "hé"
    for sealed, text in ((thought["encrypted_content"], "hé"), ("gAAAA-of-another-server", "")):
        bare = {"type": "reasoning", "summary": [], "encrypted_content": sealed}
        later = create(script, input=[*asked, bare, answer, *user(say("ok"))])
        items = script.client.responses.input_items.list(later.id, order="asc").data
        assert items[1].content[0].text == text
    assert create(script, input=asked).output[0].encrypted_content is None


def test_a_compacted_conversation_keeps_the_users_words_and_gives_the_model_its_summary(script):
    asked = [{"role": "developer", "content": "Be kind."}, *user(calling("look"))]
    first = create(script, input=asked, tools=[LOOK], store=False)
    # The summary is itself a script, so the next reply shows that the model got it.
    output = "x" * 1000 + say(say("recalled"))
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": output}
    history = [*asked, *replayed(first), result]
    body = {"model": "chat", "input": history, "tools": [LOOK]}
    compacted = strictly(CompactedResponse, without_messages(script, body))
    assert_goes_on_from(compacted, first)
    items = script.client.responses.compact(model="chat", input=history).output
    assert [getattr(each, "role", each.type) for each in items] == [
        "developer",
        "user",
        "compaction",
    ]
    sent = [each.to_dict(warnings=False) for each in items]
    later = create(script, input=sent, store=False)
    assert (later.output_text, later.usage.input_tokens < 1000) == ("recalled", True)

    events = stream(script, input=[*history, {"type": "compaction_trigger"}], tools=[LOOK])
    [done] = [each.item for each in events if each.type == "response.output_item.done"]
    assert done.encrypted_content == items[-1].encrypted_content
    after = create(script, previous_response_id=events[-1].response.id)
    assert (after.output_text, after.usage.input_tokens) == ("recalled", later.usage.input_tokens)


def without_messages(server, body):
    """The SDK's type has no room for the user's messages, which OpenAI itself returns."""
    reply = server.http.post(f"{PATH}/compact", json=body).json()
    return reply | {"output": reply["output"][-1:]}


def test_compaction_takes_a_conversation_that_is_too_long_and_fails_if_it_has_no_summary(script):
    turns = [*user("x" * 3000), {"role": "assistant", "content": "y" * 3000}, *user(say("ok"))]
    reply = script.http.post(f"{PATH}/compact", json={"model": "chat", "input": turns}).json()
    assert (reply["dropped"]["messages"], len(reply["output"])) == (2, 3)
    with pytest.raises(openai.InternalServerError, match="no summary"):
        script.client.responses.compact(model="chat", input=say(" "))


def test_compaction_of_one_long_task_loses_only_its_first_steps(script):
    history = user("Do it.")
    for at, output in enumerate(["x" * 2500, "y" * 600, say("all done")]):
        call = {"type": "function_call", "call_id": f"c{at}", "name": "look"}
        history += [call, {"type": "function_call_output", "call_id": f"c{at}", "output": output}]
    reply = script.http.post(f"{PATH}/compact", json={"model": "chat", "input": history}).json()
    assert reply["dropped"]["messages"] == 2
    assert unseal(reply["output"][-1]["encrypted_content"]) == "all done"


def test_a_response_gives_the_sampling_that_it_used(script):
    reply = post(script, input=say("a"), top_p=0.5, frequency_penalty=0.25).json()
    names = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
    assert json.dumps([reply[name] for name in names]) == "[0.0, 0.5, 0.0, 0.25]"

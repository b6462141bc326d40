"""The place where two chats part is found under real templates."""

import pytest
from msgspec import json

from backends.base import Usage
from gateway.chat.conversation import Conversation, Message, Text, Tool, ToolCall
from gateway.chat.plan import plan_chat
from gateway.inference.misses.explanation import compare, explain
from gateway.inference.misses.history import PROMPTS_A_KEY, Prompt, PromptHistory
from gateway.inference.misses.places import locate, tool_hashes
from tests.support.histories import PARAMETERS, real

FAMILIES = ["Qwen3.5-4B", "openai-gpt-oss-120b", "GLM-4.7-Flash", "google-gemma-4-31B-it"]
WORDS = {"system": "brief", "tool": "skies", "user": "Oslo", "call": "Bergen", "result": "rain"}


def sitting(**changes):
    words = WORDS | changes
    messages = [
        Message("system", [Text(f"This is how to be {words['system']} in this house.")]),
        Message("user", [Text("hi")]),
        Message("assistant", [Text("Hello.")]),
        Message("user", [Text(f"Is {words['user']} wet?")]),
        Message("assistant", [ToolCall("a", "get", json.encode({"city": words["call"]}).decode())]),
        Message("tool", [Text(f"It has {words['result']} today.")], call_id="a"),
    ]
    tools = [Tool("put", "Keeps this.", PARAMETERS), Tool("get", words["tool"], PARAMETERS)]
    return Conversation(messages=messages, tools=tools)


@pytest.mark.parametrize("template", FAMILIES)
def test_each_change_is_found_in_its_own_message_or_tool(template):
    def prompt(conversation):
        text = plan_chat(real(template), conversation).prompt
        return Prompt.of([], text, tool_hashes(conversation.tools))

    def place(changed):
        found = locate(0, prompt(new := sitting(**{changed: "Zzz"})), prompt(sitting()), new)
        return found.tool, found.message, found.character

    assert {changed: place(changed) for changed in WORDS} == {
        "system": (None, 0, len("This is how to be ")),
        "tool": (1, None, None),
        "user": (None, 3, len("Is ")),
        "call": (None, 4, None),
        "result": (None, 5, len("It has ")),
    }


@pytest.mark.parametrize(("cached", "miss"), [(7763, "new"), (7753, "new"), (7000, "evicted")])
def test_a_next_turn_that_resumes_from_the_last_checkpoint_is_no_eviction(cached, miss):
    precedent = compare(Prompt.of([1] * 7933), Prompt.of([1] * 7763), None)
    assert explain(Usage(prompt_tokens=7933, cached_tokens=cached), precedent).miss == miss


def test_a_long_conversation_takes_one_place_and_the_oldest_prompt_goes_first():
    history, old = PromptHistory(), Prompt.of([7, 7])
    history.add("key", "model", old)
    for length in range(1, 2 * PROMPTS_A_KEY):
        history.add("key", "model", Prompt.of([1] * length))
    assert history.nearest("key", "model", Prompt.of([7, 8])) is old
    for token in range(100, 99 + PROMPTS_A_KEY):
        history.add("key", "model", Prompt.of([token]))
    assert history.nearest("key", "model", old).shared_tokens(old) == 0

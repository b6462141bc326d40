"""llm-comply's checks against the published schemas."""

import json

import pytest

from gateway.chat.formats.generic import GENERIC
from tests.support.comply import failures, spec
from tests.support.responses import post
from tests.support.scripted import say
from tests.support.server import CHAT_MODEL, serving

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:jsonschema.RefResolver")]


@pytest.fixture(scope="module")
def steady(tmp_path_factory, home):
    """The checks set no limit, and a small model left to itself may repeat a call for ever."""
    settings = "threads = 1\ncontext = 1024\ndefaults = {temperature = 0, frequency_penalty = 1}"
    config = f'[models.chat]\nsource = "{CHAT_MODEL}"\n{settings}'
    with serving(tmp_path_factory.mktemp("steady"), config, home=home) as server:
        yield server


@pytest.mark.parametrize(("suite", "prefix"), [("open-responses", ""), ("openai-chat", "chat-")])
def test_all_but_images_pass_on_a_real_model(steady, suite, prefix):
    failed = failures(steady, suite)
    assert failed.pop(f"{prefix}image-input")[0].startswith("HTTP 400")
    # It is skipped for any model that does not have the name of one of OpenAI's.
    assert "reasoning requires" in failed.pop(f"{prefix}reasoning-summary")[0]
    assert failed == {}


def test_anthropics_pass_but_for_images(steady):
    failed = failures(steady, "anthropic")
    # It runs its test of thinking only for models that have Claude's names.
    assert failed.keys() == {"anth-image-input", "anth-thinking-display"}, failed
    assert failed["anth-image-input"][0].startswith("HTTP 400")


@pytest.mark.parametrize("ending", ["", "☹"])
@pytest.mark.parametrize("limit", [None, 50])
def test_calls_and_cut_and_failed_streams_fit_open_responses(script, ending, limit):
    reply = say("Looking.\n" + GENERIC.spell([("look", {})]) + ending, 0.003)
    tool = {"type": "function", "name": "look"}
    choice = {"type": "allowed_tools", "tools": [tool]}
    fields = {"tools": [tool], "tool_choice": choice, "max_output_tokens": limit}
    text = post(script, input=reply, stream=True, **fields).text
    sent = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    schemas = spec("open-responses")
    assert len(sent) > 8
    assert [
        fault for each in sent for fault in schemas.validate_sse_event(each["type"], each)
    ] == []

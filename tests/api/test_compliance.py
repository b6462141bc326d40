"""llm-comply's checks against the published schemas."""

import json

import pytest

from gateway.chat.formats.generic import GENERIC
from tests.support.comply import failures, spec
from tests.support.responses import post
from tests.support.scripted import say
from tests.support.server import on_one_backend

pytestmark = pytest.mark.heavy


@on_one_backend
@pytest.mark.parametrize("suite", ["open-responses", "openai-chat"])
def test_all_but_images_pass_on_a_real_model(server, suite):
    failed = failures(server, suite)
    assert failed == {}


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

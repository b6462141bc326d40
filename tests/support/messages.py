"""Anthropic's SDK, with replies checked field by field against its own types."""

import json

import anthropic
import pytest
from anthropic.types import Message

from tests.support.scripted import say
from tests.support.wire import strictly, user

WEATHER = {
    "name": "weather",
    "input_schema": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 20}},
        "required": ["city"],
    },
}


def client_of(server, key="any"):
    return anthropic.Anthropic(base_url=server.origin, api_key=key, max_retries=0, timeout=120)


def body(reply="ok", **fields):
    return {"model": "chat", "max_tokens": 1000, "messages": user(say(reply))} | fields


def create(client, reply="ok", **fields):
    """The plain reply, once it has been seen to equal the streamed one."""
    raw = client.messages.with_raw_response.create(**body(reply, **fields))
    plain = strictly(Message, json.loads(raw.http_response.content))
    with client.messages.stream(**body(reply, **fields)) as stream:
        streamed = stream.get_final_message()
    assert _substance(streamed) == _substance(plain)
    return plain


def _substance(message):
    blocks = [each.model_dump(exclude={"id", "parsed_output"}) for each in message.content]
    counts = prompt_tokens(message.usage), message.usage.output_tokens
    return blocks, message.stop_reason, message.stop_sequence, counts


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def failure(client, reply="ok", **fields):
    """The status, type and message of a request that must fail."""
    with pytest.raises(anthropic.APIStatusError) as caught:
        client.messages.create(**body(reply, **fields))
    error = caught.value
    assert error.body["type"] == "error"
    assert error.request_id.startswith("req_")
    return error.status_code, error.body["error"]["type"], error.body["error"]["message"]

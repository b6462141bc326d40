"""Requests for responses, checked against the SDK's types."""

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.wire import strictly

PATH = "/v1/responses"
_events = TypeAdapter(ResponseStreamEvent)


def post(server, **fields):
    return server.http.post(PATH, json={"model": "chat"} | fields)


def create(server, **fields):
    response = post(server, **fields)
    assert response.status_code == 200, response.text
    return strictly(Response, response.json())


def stream(server, **fields):
    """Each event is checked against the SDK's types, and against its own name."""
    blocks = post(server, stream=True, **fields).text.strip().split("\n\n")
    names, data = zip(*(block.split("\n") for block in blocks), strict=True)
    events = [_events.validate_json(each.removeprefix("data: "), strict=True) for each in data]
    assert list(names) == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def count(server, **fields):
    return server.client.responses.input_tokens.count(model="chat", **fields).input_tokens

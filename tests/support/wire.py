"""Requests whose replies are checked, field by field, against the SDK's own types."""

import json
import socket

from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from tests.support.server import events

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
# Rounding depends on the batch, and can change a real model's choice between two close tokens.
# For the six tokens after this prompt, SmolLM2's best logit leads by more than 2.
COUNTING = "1, 2, 3, 4, 5,"
_OUR_FIELDS = {"timings", "dropped", "reasoning_content", "reasoning_cut", "store"}
# Open Responses has these, and OpenAI's SDK does not.
_OUR_FIELDS |= {"presence_penalty", "frequency_penalty"}


def user(content):
    return [{"role": "user", "content": content}]


def strictly(kind, data):
    parsed = kind.model_validate_json(json.dumps(data), strict=True)
    assert _extras(parsed) <= _OUR_FIELDS
    return parsed


def _extras(value):
    if isinstance(value, list):
        return set().union(*map(_extras, value))
    if isinstance(value, BaseModel):
        return set(value.model_extra or {}) | _extras(list(vars(value).values()))
    return set()


def _post(server, path, body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response


def chat(server, messages="Name a colour.", **fields):
    messages = user(messages) if isinstance(messages, str) else messages
    body = {"model": "chat", "messages": messages} | fields
    return strictly(ChatCompletion, _post(server, CHAT, body).json())


def chat_stream(server, messages="Name a colour.", **fields):
    messages = user(messages) if isinstance(messages, str) else messages
    body = {"model": "chat", "messages": messages, "stream": True} | fields
    return [strictly(ChatCompletionChunk, data) for data in events(_post(server, CHAT, body).text)]


def joined(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(choice.delta.content or "" for choice in choices)


def complete(server, prompt, **fields):
    return _completion(
        _post(server, COMPLETIONS, {"model": "chat", "prompt": prompt} | fields).json()
    )


def complete_stream(server, prompt, **fields):
    body = {"model": "chat", "prompt": prompt, "stream": True} | fields
    return [_completion(data, True) for data in events(_post(server, COMPLETIONS, body).text)]


def _completion(data, is_chunk=False):
    """The SDK's type has no room for two nulls that OpenAI itself sends; those are filled in."""
    filled = json.loads(json.dumps(data))
    for choice in filled["choices"]:
        if is_chunk and choice["finish_reason"] is None:
            choice["finish_reason"] = "stop"
        logprobs = choice["logprobs"]
        if logprobs and logprobs["token_logprobs"][:1] == [None]:
            logprobs["token_logprobs"][0], logprobs["top_logprobs"][0] = 0.0, {}
    strictly(Completion, filled)
    return Completion.construct(**data)


def embed(server, inputs, **fields):
    body = {"model": "embed", "input": inputs} | fields
    return strictly(CreateEmbeddingResponse, _post(server, EMBEDDINGS, body).json())


def error(response, status):
    """The error object of a response that must have `status`."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    assert response.headers["x-request-id"]
    assert set(response.json()) == {"error"}
    detail = response.json()["error"]
    assert set(detail) == {"message", "type", "param", "code"}
    return detail


def sent(server, path, fields):
    """The connection of a request whose reply has not been read. Closing it hangs up."""
    body = json.dumps(fields).encode()
    return begun(server, path, body, len(body))


def begun(server, path, start, length, headers=""):
    """As `sent`, for a body of `length` bytes of which only `start` is sent."""
    key = server.http.headers.get("authorization", "")
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: {key}\r\n{headers}"
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    connection.sendall(f"{head}Content-Length: {length}\r\n\r\n".encode() + start)
    return connection


def refused(server, path=CHAT, status=400, **fields):
    bodies = {
        CHAT: {"model": "chat", "messages": user("Hi"), "max_tokens": 1},
        COMPLETIONS: {"model": "chat", "prompt": "Hi", "max_tokens": 1},
        EMBEDDINGS: {"model": "embed", "input": "Hi"},
    }
    # The json module escapes a lone surrogate, which httpx's encoder would refuse.
    return error(server.http.post(path, content=json.dumps(bodies.get(path, {}) | fields)), status)

"""Ollama's SDK, and plain requests, against one of our servers."""

import json

import ollama


def sdk(server, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return ollama.Client(server.origin, headers=headers, verify=False)


def post(server, path, **fields):
    """Labelled as a form, as `curl -d` does."""
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    body = json.dumps({"model": "chat"} | fields)
    return server.http.post(f"/api/{path}", content=body, headers=form)


def lines(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/x-ndjson"
    assert response.text.endswith("\n")
    return [json.loads(line) for line in response.text.splitlines()]


def whole(server, path, **fields):
    response = post(server, path, stream=False, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def refusal(response, status=400):
    assert response.status_code == status, response.text
    assert set(response.json()) == {"error"}
    return response.json()["error"]

"""The seams that APIs and plug-ins build on, through the manual's own API and a plug-in."""

import json
import os
import re
import sys

import pytest

from backends.base import Generate, Grammar, Tokenize
from backends.errors import ConfigError
from backends.process import wire
from backends.system.ipc import HEADER
from gateway.settings.loading import load_settings
from tests.support.accounts import ADMIN, ledger, new_key
from tests.support.scripted import say
from tests.support.server import PLUGINS, ROOT, serving
from tests.support.wire import EMBEDDINGS, embed, error, refused, user

LAUNCHER = f"""#!{sys.executable}
import ask
from gateway.apis import registry
from gateway.cli import main

registry.APIS += (ask.api,)
main()
"""
CONFIG = """
[models.chat]
source = "a/b"
backend = "two_tasks"
height = 2.5
fallbacks = ["spare"]

[models.spare]
source = "a/c"
backend = "scripted"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (metadata := folder / "two_tasks-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: two_tasks\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "[hearthgate.backends]\ntwo_tasks = tests.core.two_tasks\n"
    )
    page = (ROOT / "docs" / "extending.md").read_text()
    (folder / "ask.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    (folder / "launch").write_text(LAUNCHER)
    (folder / "launch").chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def extended(site):
    path = os.pathsep.join(map(str, (site, PLUGINS, ROOT)))
    with serving(
        site, CONFIG, "--api-key", ADMIN, command=site / "launch", PYTHONPATH=path
    ) as server:
        yield server


def ask(server, secret, question, **fields):
    body = {"model": "chat", "question": question} | fields
    return server.http.post("/ask", json=body, headers={"x-api-key": secret})


def test_a_new_api_gets_events_with_the_matched_stop_and_is_billed(extended):
    holder = new_key(extended)
    reply = ask(extended, holder.secret, say("one two three"), stop=["four", "o th"])
    *texts, last = map(json.loads, reply.text.splitlines())
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert ("".join(each["text"] for each in texts), last["stopped_at"]) == ("one tw", "o th")
    [row] = ledger(extended.folder, key_id=holder.id)
    assert (row["route"], row["completion_tokens"], row["outcome"]) == ("/ask", 3, "ok")


def test_a_new_api_takes_its_key_and_words_every_error_its_own_way(extended):
    wrong = ask(extended, "wrong", "Hi")
    assert (wrong.status_code, "x-api-key: KEY" in wrong.json()["problem"]) == (401, True)
    holder = new_key(extended, rpm=1)
    assert "`question`" in ask(extended, holder.secret, None).json()["problem"]
    assert "fell over" in ask(extended, holder.secret, say("a☹")).text.splitlines()[-1]
    limited = ask(extended, holder.secret, "Hi")
    assert (limited.status_code, list(limited.json())) == (429, ["problem"])
    assert int(limited.headers["retry-after"]) > 0
    error(extended.http.get("/v1/models", headers={"x-api-key": ADMIN}), 401)


def test_a_model_serves_each_of_its_capabilities_and_no_other(extended):
    holder = new_key(extended)
    assert embed(holder, "Hi", model="chat").data[0].embedding == [2.5]
    assert holder.ask("ok").json()["choices"][0]["message"]["content"] == "ok"
    assert [row["task"] for row in ledger(extended.folder, key_id=holder.id)] == [
        "embed",
        "generate",
    ]
    assert "For this route use chat." in refused(holder, EMBEDDINGS, model="spare")["message"]
    ranking = refused(holder, "/v1/rerank", model="chat", query="a", documents=["b"])
    assert "/v1/completions and /v1/embeddings" in ranking["message"]


def test_the_worker_says_whose_fault_a_failure_is(extended):
    holder = new_key(extended)
    assert "it has tildes" in refused(holder, messages=user("~~~"))["message"]
    assert refused(holder, messages=user(say("☹")), status=500)["code"] == "backend_error"
    tried = [row["model"] for row in ledger(extended.folder, key_id=holder.id)]
    assert tried == ["chat", "chat", "spare"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("height = 2.5", "height = 0"), "`height`: Input should be greater than 0"),
        (("height", "heigth"), "unknown key `heigth`; did you mean `height`"),
        (('"two_tasks"', '"auto"'), "unknown key `height`"),
    ],
)
def test_a_plug_in_validates_its_own_settings(site, tmp_path, monkeypatch, change, message):
    monkeypatch.syspath_prepend(site)
    (tmp_path / "h.toml").write_text(CONFIG.replace(*change))
    with pytest.raises(ConfigError, match=rf"\[models.chat\] {message}"):
        load_settings(tmp_path / "h.toml")


@pytest.mark.parametrize("asked", [Generate([[1]]), Tokenize(["a"], True), Grammar("g", ("m",))])
def test_a_request_crosses_the_wire_as_its_own_type(asked):
    command = wire.commands.decode(wire.frame(wire.Submit(7, asked))[HEADER.size :])
    assert (command.job, command.request) == (7, asked)

"""The routes that the console's pages are made from, without a browser."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from gateway.clients.agents import AGENTS
from gateway.clients.connection import Connection
from gateway.clients.sdks import SDKS, curl
from tests.support import scripted
from tests.support.accounts import ADMIN, new_key
from tests.support.console import load, setups
from tests.support.scripted import TEMPLATE, say
from tests.support.server import on_one_backend, run, serving, wait_for
from tests.support.wire import CHAT, user

AWKWARD = 'it\'s "$(exit)" `x` \\ é'


def recent(admin, response):
    def found():
        listed = admin.http.get("/admin/requests").json()["data"]
        return next((r for r in listed if r["id"] == response.headers["x-request-id"]), None)

    return wait_for(found)


def test_the_latest_requests_say_where_the_time_went_and_keep_no_text(team, admin):
    holder = new_key(team)
    for hour in (1, 2):
        system = [{"role": "system", "content": f"Confidential: it is {hour} and all is well."}]
        response = holder.ask(messages=[*system, *user(say("ok"))])
    row, reply = recent(admin, response), response.json()
    assert (row["key_id"], row["model"], row["outcome"]) == (holder.id, "script", "ok")
    assert row["cached_tokens"] == reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert row["timings"] | {"total_ms": 0} == reply["timings"] | {"total_ms": 0}
    assert row["timings"]["cache"]["parted_at"]["character"] == 20

    refused = recent(admin, holder.ask(model="Confidential"))
    assert (refused["outcome"], refused["error"]) == ("failed", "model_not_found")
    stranger = team.http.post(CHAT, json={}).headers["x-request-id"]
    team.record(stranger)
    listed = admin.http.get("/admin/requests").text
    assert "Confidential" not in listed
    assert stranger not in listed


def test_the_applied_template_is_the_prompt_that_is_billed(team):
    holder, messages = new_key(team), user(say("1") + "<|im_end|>")
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 1}}}
    body = {"model": "chat", "messages": messages, "response_format": form}
    applied = holder.http.post("/apply-template", json=body).json()
    assert holder.usage()["usage"]["total"]["requests"] == 0
    assert applied["count"] == holder.ask(**body).json()["usage"]["prompt_tokens"]
    assert messages[0]["content"] in applied["prompt"]
    assert '{"const": 1}' in applied["prompt"]
    assert applied["prompt"].endswith("<|im_start|>assistant\n")


def test_a_schemas_fields_are_read_as_a_decision_reads_them(admin):
    mood = {"description": "How?", "oneOf": [{"const": "up", "description": "Glad"}, {"const": 2}]}
    schema = {"properties": {"mood": {"$ref": "#/$defs/m"}}, "$defs": {"m": mood}}
    [field] = admin.http.post("/v1/decisions/fields", json={"schema": schema}).json()["fields"]
    options = [{"value": "up", "description": "Glad"}, {"value": 2, "description": ""}]
    assert field == {"name": "mood", "description": "How?", "options": options}
    response = admin.http.post("/v1/decisions/fields", json={"schema": {"type": "string"}})
    assert response.json()["error"]["code"] == "invalid_json_schema"


def test_a_key_is_renamed_unless_the_name_is_taken(team, admin):
    holder, other = new_key(team, rpm=5), new_key(team)
    for name, status in [(other.name, 400), ("api-key", 400), (holder.name, 200), (AWKWARD, 200)]:
        response = admin.http.patch(f"/admin/keys/{holder.id}", json={"name": name})
        assert response.status_code == status
    own = holder.usage()
    assert (own["key"]["name"], own["key"]["rpm"], own["is_admin"]) == (AWKWARD, 5, False)
    assert admin.usage()["is_admin"]


@pytest.mark.heavy
def test_the_command_renames_a_key_and_says_when_no_admin_is_left(tmp_path):
    def noted(*arguments):
        return run("keys", *arguments, home=tmp_path).stderr

    for name in ("ada", "bob"):
        noted("create", name, "--admin")
    assert noted("update", "ada", "--name", "eve", "--no-admin") == "Updated 'eve'.\n"
    assert "no admin key is left" in noted("revoke", "bob")


def test_the_settings_name_only_the_keys_models_and_never_the_key(team):
    holder = new_key(team, models=["other"])
    given = setups(holder, url="https://example.com/llm/")
    assert {agent.title for agent in AGENTS.values()} < given.keys()
    assert "context of 4,096 tokens, and Codex needs" in given["Codex"]["warning"]
    for each in given.values():
        assert "https://example.com/llm" in each["code"]
        assert "HEARTHGATE_API_KEY" in each["code"]
        assert holder.secret not in each["code"]
    assert "script" not in given["opencode"]["code"]
    assert holder.http.get("/v1/connect?model=script").status_code == 404
    assert holder.http.get("/v1/connect?url=file:///").status_code == 400


@pytest.mark.heavy
def test_the_settings_run_as_they_stand_whatever_the_model_is_called(tmp_path):
    if not shutil.which("curl"):
        pytest.skip("needs the program curl")
    template = json.dumps(say("Red") + TEMPLATE)
    config = scripted.config(model=f"chat_template = {template}")
    config = config.replace("models.script", f"models.{json.dumps(AWKWARD)}")
    with serving(tmp_path, config, "--api-key", ADMIN) as server:
        holder = new_key(server)
        given = setups(holder, model=AWKWARD)
        (tmp_path / "claude").write_text(
            '#!/bin/sh\nprintf %s "$ANTHROPIC_MODEL $ANTHROPIC_AUTH_TOKEN"'
        )
        (tmp_path / "claude").chmod(0o755)
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        variables = os.environ | {"HEARTHGATE_API_KEY": holder.secret, "PATH": path}

        def printed(program, code):
            return subprocess.check_output([program, "-c", code], env=variables)

        assert printed("sh", given["Claude Code"]["code"]).decode() == f"{AWKWARD} {holder.secret}"
        assert json.loads(printed("sh", given["curl"]["code"]))["model"] == AWKWARD
        # In one process, since most of the time goes into imports that they share.
        programs = [each["code"] for each in given.values() if "pip" in (each["install"] or "")]
        answers = printed(sys.executable, "\n".join(f"exec({code!r}, {{}})" for code in programs))
        assert answers.split() == [b"Red"] * 6


@pytest.mark.heavy
@on_one_backend
def test_the_settings_for_embedding_and_reranking_run_as_they_stand(server, capsys):
    if not shutil.which("curl"):
        pytest.skip("needs the program curl")
    load(server, "rerank")
    embedding, reranking = (setups(server, model=model) for model in ("embed", "rerank"))
    vectors, ranks = (
        json.loads(subprocess.check_output(["sh", "-c", each["curl"]["code"]]))
        for each in (embedding, reranking)
    )
    assert ranks["results"][0]["index"] == 1
    for title in ("OpenAI for Python", "Ollama for Python", "LangChain"):
        exec(embedding[title]["code"], {})
        vector = json.loads(capsys.readouterr().out)
        assert vector == pytest.approx(vectors["data"][0]["embedding"], abs=0.01)


@pytest.mark.heavy
def test_the_settings_for_a_model_that_cannot_chat_run_as_they_stand(script, capsys):
    if not shutil.which("curl"):
        pytest.skip("needs the program curl")
    to = Connection(script.origin, "script", {})
    reply = json.loads(subprocess.check_output(["sh", "-c", curl(to, ["completion"])]))
    [program] = filter(None, (sdk.program(to, ["completion"]) for sdk in SDKS))
    exec(program, {})
    assert capsys.readouterr().out == reply["choices"][0]["text"] + "\n"

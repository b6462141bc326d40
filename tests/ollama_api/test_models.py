"""Listing models, loading and unloading them, and those that another server runs."""

import json
import re
from datetime import UTC, datetime

import pytest

from gateway.apis.ollama.decode import decode_chat
from gateway.apis.ollama.upstream import give_ids
from gateway.chat.formats.generic import GENERIC
from schemas.ollama.generation import OllamaChatRequest
from tests.support.accounts import ADMIN, Holder, ledger, new_key
from tests.support.ollama_clients import post, refusal, sdk
from tests.support.scripted import say
from tests.support.server import serving, wait_for
from tests.support.templates import THINKING
from tests.support.wire import chat, user


@pytest.fixture(scope="module")
def front(tmp_path_factory, script):
    def model(name, settings):
        return f'[models.{name}]\nsource = "a/{name}"\nbackend = "scripted"\n{settings}\n'

    def upstream(name, source, settings=""):
        place = f'backend = "openai"\nsource = "{source}"\nbase_url = "{script.base_url}"'
        return f"[models.{name}]\n{place}\n{settings}\n"

    config = model("pinned", f"chat_template = {json.dumps(THINKING)}\ndefaults.max_tokens = 99")
    config += model("own", "preload = false\nidle_timeout = 3600")
    config += model("shared", "preload = false")
    config += model("broken", 'preload = false\nfallbacks = ["far"]')
    config += upstream("far", "script", "context = 2000")
    folder = tmp_path_factory.mktemp("front")
    (folder / "refuse-broken").touch()
    with serving(folder, config, "--api-key", ADMIN) as server:
        yield server
        assert "Traceback" not in server.log


def hours_left(server, name):
    """None if it is not loaded."""
    times = {each.model: each.expires_at for each in sdk(server, ADMIN).ps().models}
    end = times.get(f"{name}:latest")
    return end and round((end - datetime.now(UTC)).total_seconds() / 3600, 1)


def test_the_probes_that_clients_start_with_need_no_key(team):
    assert team.http.get("/").text == "Ollama is running"
    assert "<html" in team.http.get("/", headers={"Accept": "text/html,*/*;q=0.8"}).text
    assert all(team.http.head(path).status_code == 200 for path in ("/", "/api/version"))
    version = team.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)


def test_a_listed_name_works_on_openais_routes_too(script):
    listed = sdk(script).list().models
    assert [each.model for each in listed] == ["script:latest", "chat:latest"]
    assert re.fullmatch("[0-9a-f]{64}", listed[0].digest)
    assert chat(script, say("ok"), model=listed[1].model).choices[0].message.content == "ok"
    assert script.client.models.retrieve(listed[0].model).id == "script:latest"
    assert "not found" in refusal(post(script, "show", model="chat:7b"), 404)


def test_show_has_what_copilot_and_continue_read(script):
    shown = script.http.post("/api/show", json={"name": "chat:latest"}).json()
    assert shown["capabilities"] == ["completion", "tools", "insert"]
    info = shown["model_info"]
    assert info[f"{info['general.architecture']}.context_length"] == 4096
    assert re.search(r"^num_ctx\s+4096$", shown["parameters"], re.MULTILINE)
    assert ".Suffix" in shown["template"]
    assert "<|im_start|>" in shown["template"]


@pytest.mark.heavy
def test_show_follows_the_template_and_the_settings(front):
    shown, far = map(sdk(front, ADMIN).show, ("pinned", "far"))
    assert "thinking" in shown.capabilities
    assert re.search(r"^num_predict\s+99$", shown.parameters, re.MULTILINE)
    assert far.modelinfo["unknown.context_length"] == 2000
    assert far.capabilities == ["completion", "tools", "insert"]


def test_a_model_that_is_set_to_stay_is_not_unloaded_by_a_key(team):
    holder = new_key(team)
    reply = sdk(team, holder.secret).generate("other", say("ok"), keep_alive=0)
    assert reply.response == "ok"
    assert "stay loaded" in refusal(post(holder, "chat", model="other", keep_alive=0), 403)
    assert hours_left(team, "other") > 500_000


@pytest.mark.heavy
def test_an_admin_can_unload_such_a_model_but_only_on_purpose(front):
    client = sdk(front, ADMIN)
    assert client.generate("pinned", keep_alive="30m").done_reason == "load"
    assert hours_left(front, "pinned") > 500_000
    shown = client.show("pinned")
    assert client.chat("pinned", keep_alive=0).done_reason == "unload"
    assert client.show("pinned") == shown
    assert hours_left(front, "pinned") is None


@pytest.mark.heavy
def test_a_key_can_shorten_a_stay_and_only_an_admin_can_lengthen_it(front):
    holder = new_key(front)
    client = sdk(front, holder.secret)
    assert hours_left(front, "own") is None
    for keep_alive, hours in (("30m", 0.5), (None, 1), ("30m", 0.5), (-1, 1), ("2h", 1)):
        assert client.chat("own", keep_alive=keep_alive).done_reason == "load"
        assert hours_left(front, "own") == hours
    assert ledger(front.folder, key_id=holder.id) == []
    pieces = client.generate("own", say("one two", 0.05), keep_alive=0, stream=True)
    assert "".join(each.response for each in pieces) == "one two"
    wait_for(lambda: hours_left(front, "own") is None)
    sdk(front, ADMIN).generate("own", keep_alive="2h")
    assert hours_left(front, "own") == 2


@pytest.mark.heavy
def test_no_key_unloads_a_model_that_another_has_just_used(front):
    assert new_key(front).ask(model="shared").is_success
    for holder in (new_key(front), Holder(front, ADMIN)):
        assert post(holder, "generate", model="shared", prompt=say("ok"), keep_alive=0).is_success
        assert "Another key" in refusal(post(holder, "generate", model="shared", keep_alive=0), 409)
        assert hours_left(front, "shared") > 500_000


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["far:latest", "broken:latest"])
def test_an_upstream_answers_by_name_or_as_a_fallback(front, script, name):
    holder = new_key(front)
    client, tools = sdk(front, holder.secret), [{"function": {"name": "clock"}}]
    reply = client.chat(name, user(say(GENERIC.spell([("clock", {})]))), tools=tools, keep_alive=0)
    assert [call.function.name for call in reply.message.tool_calls] == ["clock"]
    for fields in ({}, {"raw": True}, {"suffix": "!"}):
        fields |= {"prompt": "Hi", "options": {"num_predict": 8}}
        ours, direct = client.generate(name, **fields), sdk(script).generate("chat", **fields)
        for each in ("response", "done_reason", "prompt_eval_count", "eval_count"):
            assert ours[each] == direct[each]
    assert [row["model"] for row in ledger(front.folder, key_id=holder.id)] == ["far"] * 4
    assert client.generate(name).done_reason == "load"


def test_an_upstream_is_told_which_call_each_result_answers():
    calls = [{"function": {"name": name}} for name in ("weather", "clock")]
    results = [{"role": "tool", "tool_name": "clock"}, {"role": "tool"}]
    messages = [{"role": "assistant", "tool_calls": calls}, *results]
    body = OllamaChatRequest.model_validate({"model": "m", "messages": messages})
    give_ids(messages := decode_chat(body).messages)
    ids = [call.id for call in messages[0].calls]
    assert len(set(filter(None, ids))) == 2
    assert [each.call_id for each in messages[1:]] == ids[::-1]

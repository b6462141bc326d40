import json
import re
import time

import openai
import pytest
from fastapi.routing import iter_route_contexts

from gateway.app import create_api
from tests.support import scripted
from tests.support.accounts import Holder, new_key
from tests.support.server import run, serving, wait_for
from tests.support.wire import chat, error

PUBLIC = {"/health", "/", "/docs", "/redoc", "/openapi.json", "/api/version"}
FOR_ANY_KEY = {
    *("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/usage"),
    *("/v1/models", "/v1/models/x", "/tokenize", "/detokenize", "/tokenizer_info"),
    *("/docs/x", "/v1/decisions", "/v1/decisions/presets", "/console/x"),
    *("/v1/decisions/fields", "/v1/connect", "/apply-template"),
    *(f"/v1/audio/{name}" for name in ("transcriptions", "translations", "speech")),
    *(
        "/v1/responses",
        "/v1/responses/x",
        "/v1/responses/x/input_items",
        "/v1/rerank",
        "/v2/rerank",
    ),
    *("/v1/responses/input_tokens", "/v1/files", "/v1/files/x", "/v1/files/x/content", "/"),
    *("/v1/batches", "/v1/batches/x", "/v1/batches/x/cancel", "/generate", "/generate_stream"),
    *("/v1/messages", "/v1/messages/count_tokens", "/v1/responses/compact"),
    *(f"/api/{name}" for name in ("chat", "generate", "embed", "embeddings", "tags", "ps", "show")),
}


def keys(home, *arguments):
    result = run("keys", *arguments, home=home)
    assert result.returncode == 0, result.stderr
    return result.stdout


def status(holder):
    return holder.http.get("/v1/models").status_code


def test_every_route_is_closed_unless_it_is_listed(team, admin):
    plain = new_key(team)
    routes = [
        (method, re.sub(r"{.*?}", "x", route.path))
        for route in iter_route_contexts(create_api().routes)
        for method in route.methods
    ]
    assert {path for _, path in routes} > PUBLIC | FOR_ANY_KEY | {"/admin/keys", "/metrics"}
    for method, path in routes:
        statuses = [
            client.http.request(method, path, content="{").status_code
            for client in (team, plain, admin)
        ]
        assert (statuses[0] == 401) == (path not in PUBLIC or method == "POST"), path
        assert (statuses[1] == 403) == (path not in PUBLIC | FOR_ANY_KEY), path
        assert statuses[2] not in (401, 403), path


def test_a_key_is_printed_alone_and_stored_only_as_a_hash(team):
    printed = keys(team.folder, "create", "ada", "--rpm", "5k", "--budget", "1,000", "--admin")
    assert re.fullmatch(r"hg-[0-9a-f]{64}\n", printed)
    ada = Holder(team, printed.strip())
    wait_for(lambda: status(ada) == 200)
    assert ada.ask().is_success
    shown = [keys(team.folder, "list"), ada.http.get("/admin/keys").text]
    assert all("ada" in text and ada.secret[7:] not in text for text in shown)
    files = [path for path in team.folder.iterdir() if path.is_file()]
    assert not any(ada.secret[7:].encode() in path.read_bytes() for path in files)
    assert all(path.stat().st_mode & 0o077 == 0 for path in files if ".db" in path.name)
    listed = {key["name"]: key for key in json.loads(keys(team.folder, "list", "--format", "json"))}
    assert listed["ada"].items() >= {"rpm": 5000, "budget": 1000, "admin": True}.items()


def test_the_command_changes_and_revokes_a_key_on_a_running_server(team):
    holder = new_key(team, rpm=100, tpm=5000)
    keys(team.folder, "update", holder.name, "--rpm", "none", "--budget-period", "Day")
    wait_for(lambda: holder.usage()["key"]["rpm"] is None)
    assert holder.usage()["key"].items() >= {"tpm": 5000, "budget_period": "day"}.items()
    keys(team.folder, "revoke", holder.name)
    wait_for(lambda: status(holder) == 401)
    assert "revoked" in error(holder.ask(), 401)["message"]


def test_the_admin_routes_take_effect_at_once(team, admin):
    holder, path = new_key(team, name="a/b é"), "/admin/keys/a/b é"
    assert admin.http.patch(path, json={"admin": True}).json()["admin"] is True
    assert holder.http.get(f"/admin/keys/{holder.id}").json()["name"] == "a/b é"
    assert error(admin.http.post("/admin/keys", json={"name": "a/b é"}), 400)["param"] == "name"
    assert admin.http.delete(path).json()["revoked_at"]
    assert status(holder) == 401
    error(admin.http.patch(path, json={"rpm": 1}), 400)
    successor = new_key(team, name="a/b é")
    assert admin.http.get(path).json()["id"] == successor.id
    assert (status(holder), status(successor)) == (401, 200)
    error(admin.http.delete("/admin/keys/nobody"), 404)


@pytest.mark.parametrize(
    "terms",
    [
        {"rmp": 5},
        {"rpm": 0},
        {"tpm": True},
        {"budget": 10**30},
        {"models": []},
        {"expires_at": 5},
        {"name": " "},
        {"name": "a\nb"},
        {"name": "api-key"},
    ],
)
def test_bad_terms_make_no_key(admin, terms):
    before = admin.http.get("/admin/keys").json()
    response = admin.http.post("/admin/keys", json={"name": "bad"} | terms)
    assert error(response, 400)["param"] == next(iter(terms))
    assert admin.http.get("/admin/keys").json() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["create", "a", "--rpm", "-1"], "--rpm"),
        (["create", "a", "--expires", "soon"], "2027-01-31"),
        (["create", "a", "--expires", "2020-01-01"], "past"),
        (["create", "a", "--budget-period", "week"], "--budget-period"),
        (["revoke", "nobody"], "no key 'nobody'"),
        (["revoke", "\udcff"], "not valid utf-8"),
    ],
)
def test_a_bad_command_gives_one_line(team, arguments, cause):
    result = run("keys", *arguments, home=team.folder)
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert cause in line


def test_a_key_that_is_revoked_while_its_body_arrives_is_refused(team, admin):
    leaver = new_key(team, admin=True)

    def slow_body():
        yield b'{"name": '
        time.sleep(0.2)
        admin.http.delete(f"/admin/keys/{leaver.id}")
        yield b'"back door", "admin": true}'

    error(leaver.http.post("/admin/keys", content=slow_body()), 401)


def test_a_key_expires(team, admin):
    holder = new_key(team, expires_at=int(time.time()) + 3600)
    assert status(holder) == 200
    # Only now, so that a slow write to the store cannot use up the key's life.
    terms = {"expires_at": (expiry := int(time.time()) + 3)}
    admin.http.patch(f"/admin/keys/{holder.id}", json=terms).raise_for_status()
    wait_for(lambda: status(holder) == 401)
    assert time.time() >= expiry
    with pytest.raises(openai.AuthenticationError, match="expired"):
        holder.client.models.list()


@pytest.mark.parametrize("granted", ["other", "big"])
def test_a_key_sees_only_its_models_under_any_of_their_names(team, granted):
    holder = new_key(team, models=[granted])
    assert [model.id for model in holder.client.models.list()] == ["other", "big"]
    assert all(holder.ask(model=name).is_success for name in ("other", "big", "c/d"))
    for name in ("script", "chat", "a/b", "b", "missing"):
        for response in (
            holder.ask(model=name),
            holder.http.get(f"/v1/models/{name}"),
            holder.http.get("/tokenizer_info", params={"model": name}),
            holder.http.post("/tokenize", json={"model": name, "prompt": "a"}),
        ):
            assert error(response, 404)["message"].endswith("Use one of: other, big.")
    assert holder.http.get("/tokenizer_info").json()["model"] == "other"
    error(new_key(team, models=["gone"]).http.get("/tokenizer_info"), 404)


def test_once_a_key_has_existed_the_server_is_never_open_again(tmp_path):
    with serving(tmp_path, scripted.config()) as server:
        assert status(server) == 200
        keys(tmp_path, "create", "only")
        wait_for(lambda: status(server) == 401)
        keys(tmp_path, "revoke", "only")
    with serving(tmp_path, scripted.config(), "--no-auth") as server:
        assert status(server) == 401
        assert "`no_auth` is ignored" in server.log
        for path in tmp_path.glob("hearthgate.db*"):
            path.unlink()
        wait_for(lambda: "deleted" in server.http.get("/health").text)
        assert status(server) == 401


def test_on_an_open_server_only_this_machine_is_admin(tmp_path):
    with serving(tmp_path, scripted.config('cors_origins = "*"'), "--no-auth") as server:
        for headers in (
            {"Host": "box"},
            {"X-Forwarded-For": "::1"},
            {"Origin": "https://a.example"},
        ):
            error(server.http.post("/admin/keys", json={"name": "thief"}, headers=headers), 403)
        assert server.http.post("/admin/keys", json={"name": "first"}).is_success
        assert status(server) == 401


def cached(holder):
    reply = chat(holder, "A long private prompt. " * 5, max_tokens=1)
    return reply.usage.prompt_tokens_details.cached_tokens


def test_one_key_never_gets_anothers_cached_prefix(team):
    first, second = new_key(team), new_key(team)
    assert [cached(each) > 0 for each in (first, second, first, second)] == [0, 0, 1, 1]


def test_a_setting_shares_the_cache(start):
    with start("share_prefix_cache = true") as server:
        assert [cached(new_key(server)) > 100 for _ in range(2)] == [False, True]

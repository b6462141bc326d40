"""POST /admin/models and DELETE /admin/models/ID"""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gateway.errors import GatewayError
from gateway.models.allowed import OVER_HTTP, settings_from
from gateway.models.catalog import Catalog
from gateway.models.manager import ModelManager
from gateway.models.merging import merged
from gateway.settings import ModelSettings, ServerSettings, Settings
from gateway.store import additions
from gateway.store.database import Store
from gateway.store.threaded import ThreadedStore
from tests.support import scripted
from tests.support.accounts import ADMIN, new_key
from tests.support.hub import REPO, hub
from tests.support.managing import add, admin_of, names, pids, remove, save_adapter, status
from tests.support.postgres import query
from tests.support.scripted import say
from tests.support.server import events, run, serving, wait_for
from tests.support.tiny_gguf import write_gguf
from tests.support.wire import error, joined, user


def test_a_model_is_served_from_its_adding_until_its_last_request_ends(team, admin):
    before, workers = names(admin), pids(team)
    added = add(admin, "team/new", context=512, aliases=["newer"]).json()
    assert (added["state"], added["context"], added["is_added"]) == ("ready", 512, True)
    assert names(admin) == [*before, "team/new", "newer"]
    assert add(admin, "team/new", context=512, aliases=["newer"]).is_success
    assert error(add(admin, "team/new", context=256), 409)["code"] == "name_in_use"

    messages = user(say("x" * 20, 0.03))
    stream = admin.client.chat.completions.create(model="newer", messages=messages, stream=True)
    assert "goes only with its model" in error(remove(admin, "newer"), 400)["message"]
    assert remove(admin, "team/new").json()["deleted"]
    assert joined(list(stream)) == "x" * 20
    assert (names(admin), pids(team)) == (before, workers)
    error(admin.ask(model="newer"), 404)
    error(remove(admin, "team/new"), 404)


def test_only_admins_change_models_and_not_those_of_the_settings(team, admin):
    holder = new_key(team)
    for response in (add(holder, "a"), remove(holder, "chat"), holder.http.post("/admin/reload")):
        assert error(response, 403)["code"] == "admin_key_required"
    assert error(remove(admin, "chat"), 409)["code"] == "model_configured"
    assert error(add(admin, "big"), 409)["param"] == "id"
    assert error(add(admin, "a", aliases=["chat"]), 409)["param"] == "aliases"


@pytest.mark.parametrize(
    "fields",
    [
        {"trust_remote_code": True},
        {"allow_pickle": True},
        {"api_key_env": "HOME"},
        {"base_url": "http://127.0.0.1:1/v1"},
        {"backend": " OpenAI"},
        {"chat_template": "{{ 1 }}"},
        {"adapters": {"a": "b"}},
        {"a_plug_ins_own": 1},
        {"source": "config.toml"},
        {"source": "../a/b.gguf"},
        {"source": "~nobody-at-all/a"},
        {"source": "a/" + "b" * 999},
        {"draft_model": "./"},
        {"quantize": "../../q8_0"},
        {"context": 1},
        {"fallbacks": ["absent"]},
        {"aliases": ["a\x1b[2J"]},
        {"id": "a/../b"},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_setting_that_is_unsafe_or_wrong_is_refused_by_name(admin, fields):
    response = admin.http.post("/admin/models", json={"id": "a", "source": "x/y"} | fields)
    assert [error(response, 400)["param"]] == list(fields)


def test_every_setting_that_is_allowed_exists():
    assert ModelSettings.model_fields.keys() >= OVER_HTTP


def test_a_local_source_must_be_inside_model_dir(tmp_path):
    (inside := tmp_path / "models").mkdir()
    for path in (inside / "own.gguf", tmp_path / "outside.gguf"):
        path.touch()
    (inside / "link.gguf").symlink_to(tmp_path / "outside.gguf")
    server = ServerSettings(model_dir=inside)
    for source in ("own.gguf", str(inside / "own.gguf")):
        assert settings_from({"source": source}, server).source == str(inside / "own.gguf")
    for source in ("link.gguf", "../outside.gguf", str(tmp_path / "outside.gguf"), "no.gguf"):
        with pytest.raises(GatewayError, match="a path in `model_dir`"):
            settings_from({"source": source}, server)


def test_the_settings_win_a_name_and_a_row_has_no_more_power_than_a_request():
    own = {"chat": ModelSettings(source="a/b", aliases=["big"])}
    rows = [
        additions.new("chat", "model", {"source": "c/d"}),
        additions.new("other", "model", {"source": "c/d", "aliases": ["big", "small"]}),
        additions.new("sly", "model", {"source": "c/d", "trust_remote_code": True}),
        additions.new("lora", "adapter", {"path": "p"}, "gone"),
        additions.new("twin", "copy", {}, "chat"),
    ]
    settings, left_out = merged(Settings(server=ServerSettings(), models=own), rows)
    assert {id_: (m.source, m.aliases) for id_, m in settings.models.items()} == {
        "chat": ("a/b", ["big", "twin"]),
        "other": ("c/d", ["small"]),
    }
    assert left_out.keys() == {"chat", "big", "sly", "lora"}
    assert own["chat"].aliases == ["big"]


def test_a_copy_shares_its_model_and_outlasts_it(tmp_path):
    async def check(store):
        with store.writing() as connection:
            additions.put(connection, row := additions.new("a", "model", {"source": "x/y"}))
        models = {"chat": ModelSettings(source="some/other")}
        catalog = Catalog(Settings(server=ServerSettings(home=tmp_path), models=models), [row])
        manager = ModelManager(catalog, ThreadedStore(store))
        for name, copy in [("a", "b"), ("b", "c"), ("a", "d"), ("chat", "e")]:
            await manager.copy(name, copy)
        assert catalog.find("c").model is catalog.models["a"]
        await manager.remove("d:latest")
        assert catalog.find("a").names == ["a", "b", "c"]
        for name in ("a", "e"):
            await manager.remove(name)
        assert [each.names for each in catalog.permitted(None)] == [["chat"], ["b", "c"]]
        assert catalog.models["b"].settings.source == "x/y"

    with closing(Store(tmp_path)) as store:
        asyncio.run(check(store))


@pytest.mark.heavy
def test_additions_last_through_a_restart_a_backup_and_a_collision(start, command, tmp_path):
    save_adapter(tmp_path / "adapters" / "good")
    lora = {"lora_name": "lora", "lora_path": "good", "model": "new"}
    with start() as server:
        admin = admin_of(server)
        assert add(admin, "new", context=512, prices={"input": 1e6}).is_success
        cost = admin.ask(model="new").json()["usage"]["prompt_tokens"]
        assert admin.http.post("/v1/load_lora_adapter", json=lora).is_success
        (tmp_path / "refuse-bad").touch()
        assert "told not to load" in error(add(admin, "bad", "x/bad"), 400)["message"]
        assert len(server.workers) == 2
    report = run("usage", "--by", "model", "--format", "json", home=tmp_path)
    assert [(row["model"], row["cost"]) for row in json.loads(report.stdout)] == [("new", cost)]
    (restored := tmp_path / "restored").mkdir()
    assert run("backup", restored / "hearthgate.db", home=tmp_path).returncode == 0
    assert "an adapter of new" in command("list", home=restored).stdout

    with start(model='[models.new]\nsource = "from/file"\nbackend = "scripted"') as server:
        admin = admin_of(server)
        assert status(admin, "new")["source"] == "from/file"
        assert list(admin.http.get("/admin/models").json()["not_served"]) == ["new"]
        assert "'new' was added while serving, but is left out" in server.log
    with start() as server:
        admin = admin_of(server)
        assert names(admin) == ["script", "chat", "new", "lora"]
        assert status(admin, "new")["state"] == "unloaded"
        assert admin.ask(model="lora").is_success
        assert status(admin, "new")["context"] == 512
        assert remove(admin, "new").is_success
        assert admin.http.get("/admin/models").json()["not_served"] == {}
        assert names(admin) == ["script", "chat"]


@pytest.mark.heavy
def test_gateways_on_one_database_share_additions_that_were_copied_or_made(postgres, tmp_path):
    url, folders = postgres.new_database(), [tmp_path / "one", tmp_path / "two"]
    for folder in folders:
        save_adapter(folder / "adapters" / "good")
    with closing(Store(folders[0])) as store, store.writing() as connection:
        fields = {"source": "x/y", "backend": "scripted"}
        additions.put(connection, additions.new("old", "model", fields))
    assert "additions: 1" in run("copy-store", home=folders[0], HEARTHGATE_DATABASE=url).stdout

    def gateway(folder):
        return serving(folder, scripted.config(), "--api-key", ADMIN, HEARTHGATE_DATABASE=url)

    with gateway(folders[0]) as first, gateway(folders[1]) as second:
        one, two = admin_of(first), admin_of(second)
        with ThreadPoolExecutor() as threads:
            rivals = threads.map(add, (one, two), ("new", "new"), ("x/one", "x/two"))
            assert sorted(each.status_code for each in rivals) == [200, 409]
        lora = {"lora_name": "lora", "lora_path": "good", "model": "new"}
        wait_for(lambda: "new" in names(one))
        assert one.http.post("/v1/load_lora_adapter", json=lora).is_success
        wait_for(lambda: names(two) == ["script", "old", "new", "lora"])
        assert status(one, "new")["source"] == status(two, "new")["source"]
        assert two.ask(model="lora").is_success
        assert remove(two, "new").is_success
        wait_for(lambda: names(one) == ["script", "old"] and len(first.workers) == 1)
    assert query(url, "SELECT name FROM additions") == [("old",)]


@pytest.mark.heavy
def test_a_download_shows_its_progress_and_is_deleted_if_it_does_not_load(tmp_path):
    (repo := tmp_path / "repo").mkdir()
    write_gguf(repo / "tiny-Q8_0.gguf")
    size, cache = (repo / "tiny-Q8_0.gguf").stat().st_size, tmp_path / "cache"
    body = {"source": f"{REPO}:Q8_0", "stream": True}

    def on_disk():
        return sum(path.stat().st_size for path in cache.glob("*/blobs/*"))

    with (
        hub(repo) as (address, _),
        serving(
            tmp_path, scripted.config(), HF_ENDPOINT=address, HF_HUB_CACHE=str(cache)
        ) as server,
    ):
        (repo / "stall").touch()
        with server.http.stream("POST", "/admin/models", json=body) as abandoned:
            lines = abandoned.iter_lines()
            assert any('"downloading"' in line for line in lines)
            [adding] = server.http.get("/admin/models").json()["adding"]
            assert (adding["id"], adding["total"]) == ("tiny-GGUF:Q8_0", size)
        wait_for(lambda: len(server.workers) == 1)
        (repo / "stall").unlink()
        assert names(server) == ["script"]

        failed = events(server.http.post("/admin/models", json=body | {"context": 9999}).text)
        assert "at most 512" in failed[-1]["error"]["message"]
        assert (names(server), on_disk(), len(server.workers)) == (["script"], 0, 1)

        *steps, last = events(server.http.post("/admin/models", json=body).text)
        counts = [each["completed"] for each in steps if each["status"] == "downloading"]
        assert (counts[0], counts[-1]) == (0, size)
        assert (last["status"], last["model"]["backend"], on_disk()) == ("ready", "llama", size)
        assert remove(server, "tiny-GGUF:Q8_0").is_success
        # Without its quantisation, the repo gives the same file, which was there before.
        failed = server.http.post("/admin/models", json={"source": REPO, "context": 9999})
        assert (failed.status_code, on_disk()) == (400, size)

        assert server.http.post("/admin/models", json={"source": body["source"]}).is_success
        assert remove(server, "tiny-GGUF:Q8_0", files=True).json()["freed_bytes"] == size
        assert on_disk() == 0

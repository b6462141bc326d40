"""The disk tier under a real server, with tiny models."""

import json
import os
import signal

import pytest

from backends.engine.tiers.folder import Folder
from gateway.settings import ServerSettings
from tests.support.server import run, serving, wait_for
from tests.support.tiers import saved_files
from tests.support.tiny_gguf import write_gguf

pytestmark = pytest.mark.heavy

SYSTEM = " ".join(f"rule {number}" for number in range(100))
# Whatever the disk of the machine that runs the tests.
DEFAULTS = {"HEARTHGATE_DISK_CACHE": "", "HEARTHGATE_DISK_CACHE_MIN_FREE": "0"}
ADMIN = "secret"


def start(folder, kind="full", server="", model=""):
    if not (path := folder / "tiny.gguf").exists():
        write_gguf(path, kind, context=2048)
    config = f'[server]\n{server}\n[models.chat]\nsource = "{path}"\nthreads = 1\n{model}\n'
    return serving(folder, config, HEARTHGATE_API_KEY=ADMIN, **DEFAULTS)


def cache_in(home):
    return ServerSettings(home=home).cache_folder


def as_key(key=ADMIN):
    return {"Authorization": f"Bearer {key}"}


def ask(server, question="one", key=ADMIN, system=SYSTEM):
    """Where at least nine tenths of the prompt came from, or None if nothing was cached."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    body = {"model": "chat", "messages": messages, "max_tokens": 2, "temperature": 0}
    reply = server.http.post("/v1/chat/completions", json=body, headers=as_key(key))
    usage = reply.raise_for_status().json()["usage"]
    if not (cached := usage["prompt_tokens_details"]["cached_tokens"]):
        return None
    assert cached >= 0.9 * usage["prompt_tokens"]
    return reply.json()["timings"]["cache"]["source"]


def stop(server):
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0


def new_key(server, name):
    return server.http.post("/admin/keys", json={"name": name}, headers=as_key()).json()


@pytest.mark.parametrize("kind", ["full", "window", "delta-hybrid", "recurrent"])
def test_a_new_chat_reuses_its_system_prompt_after_an_unload_and_a_restart(tmp_path, kind):
    with start(tmp_path, kind, model="idle_timeout = 0.2") as server:
        assert ask(server) is None
        unloads = server.log.count("chat: unloaded")
        wait_for(lambda: server.log.count("chat: unloaded") > unloads or not server.workers)
        assert ask(server, "two") == "disk"
        stop(server)
    with start(tmp_path, kind) as server:
        assert ask(server, "three") == "disk"


def test_a_killed_worker_has_saved_and_new_weights_find_nothing(tmp_path):
    with start(tmp_path) as server:
        assert ask(server) is None
        tokens = len(SYSTEM)
        wait_for(lambda: len(saved_files(cache_in(tmp_path))) > tokens // 256)
        server.workers[0].kill()
        wait_for(lambda: "chat: restarted" in server.log)
        assert ask(server) == "disk"
    # The same size, and the same time of writing.
    before = (path := tmp_path / "tiny.gguf").stat()
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with start(tmp_path) as server:
        assert ask(server) is None


def test_keys_stay_apart_and_revoking_one_removes_its_part(tmp_path):
    folder = Folder(cache_in(tmp_path))

    def owners():
        return {file.owner for file in folder.files()}

    with start(tmp_path) as server:
        keys = {name: new_key(server, name) for name in ("ann", "bob", "cy", "dee")}
        for name in ("ann", "bob", "cy"):
            assert ask(server, key=keys[name]["key"]) is None
        stop(server)
    listed = json.loads(run("cache", "list", "--format", "json", home=tmp_path).stdout)
    assert [(row["key"], row["model"]) for row in listed] == [
        (name, "tiny") for name in ("ann", "bob", "cy")
    ]
    assert sum(row["bytes"] for row in listed) == sum(file.size for file in folder.files())

    assert run("keys", "revoke", "ann", home=tmp_path).returncode == 0
    assert owners() == {keys["bob"]["id"], keys["cy"]["id"]}
    with start(tmp_path) as server:
        assert ask(server, key=keys["bob"]["key"]) == "disk"
        assert ask(server, key=keys["dee"]["key"]) is None
        server.http.delete("/admin/keys/bob", headers=as_key()).raise_for_status()
        wait_for(lambda: keys["bob"]["id"] not in owners())
        stop(server)
    assert owners() == {keys["cy"]["id"], keys["dee"]["id"]}

    assert "there is no 'eve'" in run("cache", "clear", "--key", "eve", home=tmp_path).stderr
    assert run("cache", "clear", "--key", "cy", "--model", "chat", home=tmp_path).returncode == 0
    assert owners() == {keys["dee"]["id"]}
    assert "dee" in run("cache", home=tmp_path).stdout
    assert run("cache", "clear", home=tmp_path).returncode == 0
    assert not owners()


def test_it_follows_store_responses_and_retention(tmp_path):
    with start(tmp_path, server="store_responses = false\ndisk_cache = true") as server:
        ask(server)
        stop(server)
    saved = saved_files(cache_in(tmp_path))
    assert saved
    for path in saved:
        os.utime(path, (day_ago := path.stat().st_mtime - 86_400, day_ago))
    with start(tmp_path, server="store_responses = false\nretention_days = 0.5") as server:
        wait_for(lambda: not saved_files(cache_in(tmp_path)))
        assert ask(server) is None
        stop(server)
    assert not saved_files(cache_in(tmp_path))


def test_replicas_read_what_each_other_saved(tmp_path):
    replicas = 'replicas = 2\nrouting = "round_robin"'
    with start(tmp_path, model=replicas) as server:
        assert ask(server) is None
        stop(server)
    with start(tmp_path, model=replicas) as server:
        wait_for(lambda: "loading" not in server.http.get("/admin/models", headers=as_key()).text)
        assert [ask(server), ask(server)] == ["disk", "disk"]

"""SIGHUP, POST /admin/reload and `hearthgate reload`"""

import os
import pty
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import httpx
import pytest

from gateway.models.reloading import LIVE
from gateway.settings import ServerSettings
from tests.support import scripted
from tests.support.accounts import ADMIN
from tests.support.managing import admin_of, names, pids, status
from tests.support.server import HEARTHGATE, environment, serving, wait_for
from tests.support.wire import error, joined

OTHER = '[models.other]\nsource = "c/other"\nbackend = "scripted"\n'


def write(server, own="", model="", more=OTHER):
    config = scripted.config(own, f'aliases = ["chat"]\n{model}') + more
    (server.folder / "config.toml").write_text(config)


def reload(server):
    return admin_of(server).http.post("/admin/reload")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    config = scripted.config(model='aliases = ["chat"]') + OTHER
    flags = "--api-key", ADMIN, "--set", "other:context=256"
    with serving(tmp_path_factory.mktemp("reloading"), config, *flags) as running:
        yield running


@pytest.fixture
def server(shared):
    yield shared
    write(shared)
    assert not reload(shared).json()["failed"]


def test_every_live_setting_exists():
    assert ServerSettings.model_fields.keys() >= LIVE


def test_what_needs_no_new_worker_keeps_the_worker_and_its_cache(server, command):
    admin, workers = admin_of(server), pids(server)
    assert admin.ask("a long reply").json()["choices"][0]["finish_reason"] == "stop"
    own = 'public_metrics = true\nport = 1\nclient_timeout_seconds = 9\napi_key = "other"'
    write(server, own, "defaults = { max_tokens = 2 }", OTHER + "context = 128")
    done = command("reload", "--api-key", ADMIN, home=server.folder)
    assert done.stdout.splitlines() == [
        "changed: script",
        "now in force: public_metrics",
        "not until a restart: client_timeout_seconds",
    ]
    reply = admin.ask("a long reply").json()
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert (pids(server), status(admin, "other")["context"]) == (workers, 256)
    assert server.http.get("/metrics").is_success


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[server", "not valid TOML"),
        ("", "has no [server] or [models] section"),
        (scripted.config("public_metrics = true", "contxt = 8") + OTHER, "did you mean `context`"),
        pytest.param(
            scripted.config("public_metrics = true") + OTHER + '[models.n]\nsource = "./no.gguf"',
            "no.gguf does not exist",
            marks=pytest.mark.heavy,
        ),
    ],
    ids=["syntax", "empty", "key", "source"],
)
def test_a_broken_file_is_refused_whole(server, text, cause):
    (server.folder / "config.toml").write_text(text)
    assert cause in error(reload(server), 400)["message"]
    assert cause in server.log
    assert names(admin_of(server)) == ["script", "chat", "other"]
    assert server.http.get("/metrics").status_code == 401


@contextmanager
def steady_requests(admin):
    """Every one of them must be answered."""
    stop = Event()

    def keep_asking():
        while not stop.is_set():
            assert admin.ask("fine", 0.01).json()["choices"][0]["message"]["content"] == "fine"

    with ThreadPoolExecutor() as threads:
        askers = [threads.submit(keep_asking) for _ in range(2)]
        try:
            yield
        finally:
            stop.set()
        for asker in askers:
            asker.result()


@pytest.mark.heavy
def test_sighup_replaces_a_changed_model_and_drops_no_request(server):
    admin, workers = admin_of(server), pids(server)
    write(server, model="context = 2048", more=OTHER + OTHER.replace("other", "third"))
    reloads = server.log.count("reloaded the settings")
    with steady_requests(admin):
        stream = admin.stream("x" * 30, 0.05)
        server.process.send_signal(signal.SIGHUP)
        assert joined(list(stream)) == "x" * 30
        wait_for(lambda: server.log.count("reloaded the settings") > reloads)
    assert "added: third; changed: script" in server.log
    assert status(admin, "script")["context"] == 2048
    assert (len(pids(server) & workers), len(server.workers)) == (1, 3)


@pytest.mark.heavy
def test_a_model_that_does_not_load_or_stays_busy_keeps_its_old_settings(server, command):
    admin = admin_of(server)
    write(server, model="context = 512")
    (server.folder / "refuse-once").touch()
    with steady_requests(admin):
        done = command("reload", "--api-key", ADMIN, home=server.folder)
    assert done.returncode == 1
    assert done.stdout == "failed: script: told not to load, once; it keeps its old settings\n"

    write(server, "unload_wait_seconds = 0.1", "context = 512")
    with admin.stream():
        assert "its requests ran on" in reload(server).json()["failed"]["script"]
    assert status(admin, "script")["context"] == 4096


@pytest.mark.heavy
def test_a_terminal_that_closes_stops_the_server_and_a_hangup_from_it_reloads(tmp_path):
    (tmp_path / "config.toml").write_text(scripted.config(model="preload = false"))
    ours, theirs = pty.openpty()

    def in_the_terminal():
        # If the tests run under `nohup`, the server would inherit that and outlast its terminal.
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.login_tty(theirs)
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)

    with (log := tmp_path / "log").open("w") as output:
        process = subprocess.Popen(
            [HEARTHGATE, "serve", "--port", "0"],
            preexec_fn=in_the_terminal,
            env=environment(tmp_path),
            cwd=tmp_path,
        )
    os.close(theirs)
    try:
        origin = wait_for(lambda: re.search(r"ready at (\S+)/v1", log.read_text()))[1]
        process.send_signal(signal.SIGHUP)
        wait_for(lambda: "reloaded the settings" in log.read_text())
        assert httpx.get(f"{origin}/health").is_success
        os.close(ours)
        assert process.wait(60) == 0
    finally:
        process.kill()
    assert log.read_text().count("reloaded the settings") == 1

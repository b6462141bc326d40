"""`hearthgate list`, `ps`, `show`, `rm` and `run`"""

import json
import os
import pty
import select
import signal
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

from backends.errors import ConfigError
from gateway.cli.client import Client, NoServerError, RefusedError, find_server
from gateway.cli.terminal_chat import harmless
from gateway.settings import ServerSettings, Settings, addresses
from tests.support import scripted
from tests.support.accounts import ADMIN
from tests.support.hub import REPO, hub
from tests.support.managing import names
from tests.support.scripted import say
from tests.support.server import HEARTHGATE, environment, has_gone, serving, wait_for
from tests.support.templates import THINKING
from tests.support.tiny_gguf import write_gguf

THINKER = scripted.config(model=f"chat_template = {json.dumps(THINKING)}")


def rows(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_server_is_found_on_its_own_port_and_asked_with_the_key_given(team, command):
    def ask(*arguments):
        return command(*arguments, home=team.folder, HEARTHGATE_API_KEY=ADMIN)

    assert [(row["name"], row["state"]) for row in rows(ask("ps", "--format", "json"))] == [
        ("script", "ready"),
        ("other", "ready"),
    ]
    shown = [line.split(None, 1) for line in ask("show", "big").stdout.splitlines()]
    assert {"id": "other", "aliases": "big", "context": "4,096"}.items() <= dict(shown).items()
    assert ask("run", "chat", say("a\x1b[2J\u009bb\r\nc")).stdout == "a\\x1b[2J\\x9bb\nc\n"
    with pytest.raises(RefusedError, match=r"No API key was sent\. Give --api-key"):
        Client(team.base_url).get("/admin/models")


def test_only_a_living_server_with_the_same_settings_file_is_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HEARTHGATE_URL", raising=False)
    settings = Settings(server=ServerSettings(home=tmp_path, host="::", port=7), models={})
    with addresses.published(tmp_path, "http://127.0.0.1:1/v1", tmp_path / "other.toml"):
        (tmp_path / "servers" / "dead.json").write_text('["http://127.0.0.1:2/v1", ""]')
        assert find_server(settings).url == "http://[::1]:7"
        plain = Settings(server=ServerSettings(home=tmp_path), models={})
        assert find_server(plain).url == "http://127.0.0.1:1"
        with addresses.published(tmp_path, "http://127.0.0.1:3/v1", None):
            assert find_server(settings).url == "http://127.0.0.1:3"
            assert find_server(settings, "localhost:4/v1/").url == "http://localhost:4"
    assert not list((tmp_path / "servers").iterdir())


@pytest.mark.parametrize("url", ["ftp://a", "http://a:x", "http://a b", "http://me:secret@a"])
def test_an_address_must_be_a_plain_url(url):
    with pytest.raises(ConfigError, match="should be a URL"):
        Client(url)


def test_another_program_on_the_port_is_no_server():
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as stranger:
        threading.Thread(target=stranger.handle_request).start()
        with pytest.raises(NoServerError, match="is not Hearthgate"):
            Client(f"127.0.0.1:{stranger.server_port}").get("/admin/models")


def test_no_control_character_reaches_the_terminal():
    controls = "".join(map(chr, [*range(32), *range(127, 160), 0x202E]))
    assert harmless(controls).replace("\t\n", "").isprintable()
    assert harmless(text := "é\t日本語 👩\u200d💻\n") == text


@pytest.mark.heavy
def test_rm_frees_what_was_downloaded_and_spares_what_is_used_or_the_users(tmp_path, command):
    for folder in (repo := tmp_path / "repo", own := tmp_path / "own"):
        folder.mkdir()
    for path in (repo / "tiny-Q8_0.gguf", repo / "tiny-F16.gguf", own / "mine.gguf"):
        write_gguf(path, context=256 + len(path.name))
    size, cache = (repo / "tiny-F16.gguf").stat().st_size, tmp_path / "cache"

    def on_disk():
        return sorted(path.name for path in cache.glob("*/snapshots/*/*"))

    with hub(repo) as (address, _):
        variables = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(cache)}

        def cli(*arguments):
            return command(*arguments, home=tmp_path, **variables)

        with serving(tmp_path, scripted.config('model_dir = "own"'), **variables) as server:
            assert cli("pull", f"{REPO}:F16").returncode == 0
            for id_, source in {
                "one": f"{REPO}:Q8_0",
                "two": f"{REPO}:Q8_0",
                "own": "mine.gguf",
            }.items():
                body = {"id": id_, "source": source}
                assert server.http.post("/admin/models", json=body).is_success
            listed = rows(cli("list", "--format", "json"))
            assert [row["from"] for row in listed] == ["settings", *["added"] * 3, "disk"]
            assert (listed[-1]["source"], listed[-1]["size"]) == (f"{REPO}:F16", size)
            assert "comes from the server's settings" in cli("rm", "script").stderr
            assert cli("rm", "one", "own", f"{REPO}:F16").stdout.count("no disk space freed") == 2
            assert (names(server), on_disk()) == (["script", "two"], ["tiny-Q8_0.gguf"])

        assert "no server is running" in cli("ps").stderr
        assert rows(cli("show", "two", "--json"))["source"] == f"{REPO}:Q8_0"
        assert cli("rm", "two").stdout.startswith("two: removed")
        assert "there is no model" in cli("rm", "own/mine.gguf").stderr
        assert [row["name"] for row in rows(cli("list", "--format", "json"))] == ["script"]
    assert (on_disk(), (own / "mine.gguf").exists()) == ([], True)


@pytest.mark.heavy
def test_run_needs_no_server_reads_a_pipe_and_keeps_thoughts_apart(tmp_path, closed_port):
    (tmp_path / "config.toml").write_text(THINKER)
    done = subprocess.run(
        [HEARTHGATE, "run", "script", "Read", "this:"],
        input=say("<think>Hm\x07.</think>\n\nYes.").encode("utf-16"),
        env=environment(tmp_path, **closed_port),
        cwd=tmp_path,
        capture_output=True,
    )
    assert (done.returncode, done.stdout) == (0, b"Yes.\n"), done.stderr
    assert done.stderr.split() == [b"Thinking...", b"Hm\\x07.", b"...done", b"thinking."]
    assert not (tmp_path / "hearthgate.db").exists()


@contextmanager
def in_a_terminal(arguments, **options):
    """Yields the process, and a function that types and then reads up to some text."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen(arguments, preexec_fn=lambda: os.login_tty(theirs), **options)
    os.close(theirs)

    def type_in(keys, until=">>> "):
        os.write(ours, keys.encode())
        seen = b""
        while until.encode() not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)
        return seen.decode()

    try:
        yield process, type_in
    finally:
        process.kill()
        os.close(ours)


@pytest.mark.heavy
def test_a_chat_remembers_its_turns_and_outlasts_ctrl_c_and_errors(tmp_path, closed_port):
    (tmp_path / "config.toml").write_text(scripted.config())
    options = {"env": environment(tmp_path, **closed_port), "cwd": tmp_path}
    with in_a_terminal([HEARTHGATE, "run", "script", "--context", "600"], **options) as terminal:
        process, type_in = terminal
        type_in("")
        workers = psutil.Process(process.pid).children()
        type_in(say("w" * 100, 0.2) + "\n", until="w")
        process.send_signal(signal.SIGINT)
        type_in("")
        message = say("Fine.") + "-" * 400 + "\n"
        assert "/clear starts a new conversation" in type_in(message)
        type_in("/clear\n")
        type_in('"""one\n', until="... ")
        assert "Fine." in type_in(message.replace("\n", '"""\n'))
        type_in("\x04", until="\n")
        assert process.wait(60) == 0
    wait_for(lambda: all(map(has_gone, workers)))

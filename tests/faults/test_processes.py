"""Processes that are killed or hang, and work on files that is cut short.

Signals in mid-stream and a worker that keeps crashing are in tests/api/test_lifecycle.py, and a
ledger on a full disk in tests/accounts/test_ledger.py.
"""

import resource
import subprocess
from contextlib import suppress

import openai
import pytest

from tests.support import scripted
from tests.support.hub import REPO, hub
from tests.support.scripted import say
from tests.support.server import (
    CHAT_MODEL,
    HEARTHGATE,
    environment,
    has_gone,
    run,
    serving,
    wait_for,
)
from tests.support.tiny_gguf import write_gguf
from tests.support.wire import chat, refused, user

CONFIG = f'[models.chat]\nsource = "{CHAT_MODEL}"\nbackend = "llama"\ncontext = 2048'


def endless(server):
    stream = server.client.chat.completions.create(
        model="chat", messages=user("Count."), stream=True, extra_body={"ignore_eos": True}
    )
    while not next(stream).choices[0].delta.content:
        pass
    return stream


@pytest.mark.heavy
def test_a_killed_or_frozen_worker_is_replaced_and_a_killed_gateway_leaves_nothing(
    tmp_path, home, within
):
    with serving(tmp_path, CONFIG, home=home) as server:
        for fault, cause in (("kill", "was killed"), ("suspend", "stopped answering")):
            stream, [worker] = endless(server), server.workers
            with within(10, f"from {fault} to the next reply"):
                getattr(worker, fault)()
                with pytest.raises(openai.APIError, match=cause):
                    list(stream)
                wait_for(lambda: server.http.get("/health").is_success)
                assert chat(server, max_tokens=1).choices
            assert has_gone(worker)
        stream, [worker] = endless(server), server.workers
        with within(10, "from the gateway's death to its worker's"):
            server.process.kill()
            wait_for(lambda: has_gone(worker))
        with pytest.raises(openai.APIConnectionError), suppress(StopIteration):
            list(stream)


@pytest.mark.heavy
def test_a_step_that_never_ends_is_given_up_and_a_slow_one_is_not(tmp_path):
    with serving(tmp_path, scripted.config(model='aliases = ["chat"]\nstep_timeout = 2')) as server:
        assert (
            "step_timeout" in refused(server, status=500, messages=user(say("x", 600)))["message"]
        )
        assert chat(server, say("abc", delay=0.8)).choices[0].message.content == "abc"


def test_an_interrupted_download_is_not_taken_for_whole(tmp_path):
    (repo := tmp_path / "repo").mkdir()
    whole = write_gguf(repo / "tiny-Q8_0.gguf").read_bytes()
    with hub(repo) as (address, _):
        variables = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache")}
        (repo / "stall").touch()
        command, settings = [HEARTHGATE, "pull", REPO], environment(tmp_path, **variables)
        with subprocess.Popen(command, env=settings, cwd=tmp_path) as pulling:
            wait_for(lambda: list(tmp_path.glob("cache/**/*.incomplete")))
            pulling.kill()
        (repo / "stall").unlink()
        with serving(tmp_path, "", REPO, **variables) as server:
            assert chat(server, model=REPO, max_tokens=1).choices
    assert [path.read_bytes() for path in tmp_path.glob("cache/**/*.gguf")] == [whole]


@pytest.mark.heavy
def test_a_conversion_that_is_killed_or_fills_the_disk_leaves_no_model(embedding_folder, tmp_path):
    command, models = [HEARTHGATE, "pull", embedding_folder], tmp_path / "models"
    options = {"env": environment(tmp_path, HEARTHGATE_BACKEND="llama"), "cwd": tmp_path}
    with subprocess.Popen(command, **options) as converting:
        wait_for(lambda: list(models.glob("*.partial")))
        converting.kill()
    assert not list(models.glob("*.gguf"))

    def fill_at_5_mb():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 * 10**6, 5 * 10**6))

    result = subprocess.run(
        command, preexec_fn=fill_at_5_mb, capture_output=True, text=True, **options
    )
    assert result.stderr.splitlines()[-1].startswith("error: cannot write")
    assert {path.suffix for path in models.iterdir()} <= {".lock"}
    assert run("pull", embedding_folder, home=tmp_path, HEARTHGATE_BACKEND="llama").returncode == 0
    assert len(list(models.glob("*.gguf"))) == 1

"""Runs the real `hearthgate` command for tests."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile

import httpx
import openai
import psutil
import pytest

from tests.support.forking import Forker

HEARTHGATE = str(Path(sys.executable).with_name("hearthgate"))
ROOT = Path(__file__).parents[2]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# Holds the metadata that registers the scripted backend, as an installed plug-in's would.
PLUGINS = Path(__file__).with_name("plugins")
# For a test that needs a real model, but checks only what is the same on every backend.
on_one_backend = pytest.mark.parametrize("backend", ["llama"], indirect=True)


def environment(home, **extra):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("HEARTHGATE_")}
    # The environment may have another checkout installed. An empty path asks for what it has.
    first = extra.pop("PYTHONPATH", str(PLUGINS))
    path = first and os.pathsep.join([first, str(ROOT)])
    # A remembered reply would equal the first one whatever the model and the sampler did.
    own = {"HEARTHGATE_HOME": str(home), "HEARTHGATE_REMEMBER_DRAWS": "false", "PYTHONPATH": path}
    # Servers share homes, and one must not find the prompts that another has read.
    return inherited | own | {"HEARTHGATE_DISK_CACHE": "false"} | extra


@cache
def _forker():
    return Forker(environment(""))


def _start(command, arguments, home, variables, **options):
    """Forks, unless a program is named, or a variable is one that Python reads as it starts."""
    line = [str(command or HEARTHGATE), *map(str, arguments)]
    options["env"] = environment(home, **variables)
    if command is None and not any(name.startswith("PYTHON") for name in variables):
        return _forker().start(line, **options)
    return subprocess.Popen(line, start_new_session=True, **options)


def run(*arguments, home, cwd=None, command=None, **variables):
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        options = {"cwd": cwd or home, "stdout": out, "stderr": err}
        process = _start(command, arguments, home, variables, **options)
        try:
            process.wait(300)
        finally:
            process.kill()
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(process.args, process.returncode, out.read(), err.read())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def has_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _is_worker(process):
    """The gateway's other children try grammars out."""
    try:
        return "trial_host" not in " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return False


def events(text):
    """The data of each event of a finished stream, which may hold nothing else."""
    lines = [line for line in text.splitlines() if line]
    assert all(line.startswith("data: ") for line in lines)
    assert lines[-1] == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-1]]


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self.folder = log_path.parent
        self._log_path = log_path

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, self.log
            return re.search(r"ready at (http://\S+)/v1", self.log)

        self.origin = wait_for(ready, 600)[1]
        self.base_url = f"{self.origin}/v1"
        # There is no TLS here, and reading the root certificates is slow.
        self.http = httpx.Client(base_url=self.origin, timeout=120, verify=False)
        self.client = openai.OpenAI(base_url=self.base_url, api_key="any", max_retries=0)

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def workers(self):
        return list(filter(_is_worker, psutil.Process(self.process.pid).children()))

    def record(self, request_id):
        """The fields of the line that accounts for a request."""
        line = wait_for(lambda: re.search(rf"id={request_id} (.*)\n", self.log))[1]
        return dict(field.split("=", 1) for field in shlex.split(line))


@contextmanager
def serving(folder, config="", *arguments, home=None, command=None, ready=True, **variables):
    """With `command=HEARTHGATE`, the installed program starts from nothing, and is no fork."""
    folder.mkdir(exist_ok=True)
    if config:
        (folder / "config.toml").write_text(config)
    log_path = folder / "server.log"
    with log_path.open("w") as log:
        line, options = ["serve", "--port", 0, *arguments], {"stdout": log, "stderr": log}
        process = _start(command, line, home or folder, variables, cwd=folder, **options)
    server = Server(process, log_path)
    try:
        if ready:
            server.wait_until_ready()
        yield server
    finally:
        process.kill()
        process.wait()

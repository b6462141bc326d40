"""Starts the servers under test on loopback, and watches their memory."""

import json
import os
import shlex
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil
from openai import OpenAI

from benchmarks.peers import OURS, Peer, ours_with

_START_SECONDS = 600


@dataclass(frozen=True)
class Server:
    name: str
    base_url: str
    model: str
    process: psutil.Process
    peer: Peer

    def move_slots(self, action: Literal["save", "restore"]) -> None:
        """What llama-server's operator can do by hand around a restart."""
        for slot in range(self.peer.saved_slots):
            url = f"{self.base_url.removesuffix('/v1')}/slots/{slot}?action={action}"
            urllib.request.urlopen(url, json.dumps({"filename": f"{slot}.bin"}).encode()).close()

    def peak_megabytes(self) -> list[float]:
        """The most resident memory of each of its processes so far, the first one first."""
        return [
            _peak(each) / 1e6 for each in (self.process, *self.process.children(recursive=True))
        ]


def _peak(process: psutil.Process) -> int:
    with suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    # Only Linux keeps a high-water mark.
    return int(process.memory_info().rss)


@contextmanager
def running(name: str, peer: Peer, model: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        word.replace("{model}", model).replace("{port}", str(port))
        for word in shlex.split(peer.command)
    ]
    origin = f"http://127.0.0.1:{port}"
    # A repeated request would otherwise be replayed, with no sampling to pay for.
    variables = os.environ | {"HEARTHGATE_REMEMBER_DRAWS": "false"}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=variables, stdout=log, stderr=log) as child,
    ):
        try:
            if not _wait_until_ready(child, origin):
                log.seek(0)
                raise SystemExit(f"{name} did not start:\n{log.read().decode(errors='replace')}")
            yield Server(name, f"{origin}/v1", model, psutil.Process(child.pid), peer)
        finally:
            child.terminate()


def _wait_until_ready(child: subprocess.Popen[bytes], origin: str) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while child.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.urlopen(f"{origin}/health", timeout=5).close()
        except OSError as error:
            # A server without that route is up once it says so.
            if getattr(error, "code", None) != 404:
                time.sleep(0.02)
                continue
        return True
    return False


@contextmanager
def configured(**models: dict[str, Any]) -> Iterator[OpenAI]:
    """A client of a Hearthgate that serves these models, each with its settings."""
    with tempfile.TemporaryDirectory() as folder:
        peer = ours_with(Path(folder), **models)
        with running(OURS, peer, "") as server:
            yield OpenAI(base_url=server.base_url, api_key="any", max_retries=0)

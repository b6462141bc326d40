"""Starts worker processes, one of them ahead of need.

A worker's imports take about as long as the gateway's. So `serve` starts a *spare* worker before it
imports the server, and the first model gets that process. This module imports next to nothing.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from backends.system import ipc


class Child(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: socket.socket
    environment: dict[str, str]


_spares: list[Child] = []


def start_spare(backend: str) -> None:
    """It imports that backend, and waits. Like any worker, it ends when this process does."""
    _spares.append(_start([backend], dict(os.environ)))


def start_worker(arguments: list[str], environment: dict[str, str]) -> Child:
    """A spare serves only if it was started with the variables that this worker needs."""
    if _spares:
        spare = _spares.pop()
        changed = dict(environment.items() - spare.environment.items())
        with suppress(OSError):
            if changed.keys() <= {ipc.ROOM_VARIABLE}:
                order = json.dumps([arguments, changed]).encode()
                spare.connection.sendall(ipc.HEADER.pack(len(order)) + order)
                return spare
        spare.process.kill()
        spare.process.wait()
        spare.connection.close()
    return _start(arguments, environment)


def wait_for_arguments(connection: socket.socket) -> list[str]:
    """In the spare."""
    if not (header := connection.recv(ipc.HEADER.size, socket.MSG_WAITALL)):
        sys.exit()
    [size] = ipc.HEADER.unpack(header)
    arguments, variables = json.loads(connection.recv(size, socket.MSG_WAITALL))
    os.environ.update(variables)
    return list(arguments)


def _start(arguments: list[str], environment: dict[str, str]) -> Child:
    ours, theirs = socket.socketpair()
    with theirs:
        # -P keeps the working folder, which may hold a `backends` of its own, off the path.
        # A new session keeps Ctrl-C for the gateway.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "backends.process.host", str(theirs.fileno()), *arguments],
            stdin=subprocess.DEVNULL,
            env=environment,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return Child(process, ours, environment)

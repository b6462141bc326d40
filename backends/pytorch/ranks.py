"""The processes that share one model: how they find each other, and how they end together.

Rank 0 has a plain socket to each of the others, for its commands. A process that dies closes its
sockets, and whoever sees one close exits too, so the group is always restarted whole.
"""

import json
import logging
import os
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from backends.errors import LoadError
from backends.spec import ModelSpec
from backends.system import ipc

log = logging.getLogger(__name__)

_JOIN_SECONDS = 600


def launched_rank() -> int | None:
    """This process's rank, if torchrun or its like has started the ranks."""
    is_launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    return int(os.environ["RANK"]) if is_launched else None


def launched_address() -> tuple[str, int]:
    """torchrun keeps its own port, and what it stores there would outlast a restart."""
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]) + 1


def follower_command(spec: ModelSpec, home: Path, address: tuple[str, int]) -> list[str]:
    fields = json.dumps(spec.for_backend())
    program = [sys.executable, "-P", "-m", "backends.pytorch.follower"]
    return [*program, fields, str(home), address[0], str(address[1]), str(os.getpid())]


def keep_following(spec: ModelSpec, home: Path) -> NoReturn:
    """For a launched rank other than 0, which has to outlive each group that it joins."""
    while True:
        subprocess.run(follower_command(spec, home, launched_address()), check=False)
        time.sleep(1)


def gather(spec: ModelSpec, home: Path) -> list[socket.socket]:
    """For rank 0: a connection from each other rank, which it starts unless they are launched."""
    size, is_launched = spec.tensor_parallel, launched_rank() is not None
    if is_launched and int(os.environ["WORLD_SIZE"]) != size:
        raise LoadError(
            f"`tensor_parallel` is {size}, and torchrun has {os.environ['WORLD_SIZE']} ranks"
        )
    address = launched_address() if is_launched else ("127.0.0.1", 0)
    with socket.create_server(address) as listener:
        children = [] if is_launched else _start(spec, home, listener.getsockname())
        listener.settimeout(1)
        deadline, others = time.monotonic() + _JOIN_SECONDS, list[socket.socket]()
        while len(others) < size - 1:
            if time.monotonic() > deadline or any(child.poll() is not None for child in children):
                raise LoadError(f"only {len(others) + 1} of its {size} ranks have started")
            with suppress(TimeoutError):
                others.append(listener.accept()[0])
                others[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=_exit_with, args=[others], daemon=True).start()
    return others


def give_up(cause: object) -> NoReturn:
    log.error("the ranks of the model are stopping: %s", cause)
    os._exit(ipc.RANK_LOST)


def _start(spec: ModelSpec, home: Path, address: tuple[str, int]) -> list[subprocess.Popen[bytes]]:
    # Without these, gloo and NCCL would listen on the machine's own address.
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": str(spec.tensor_parallel)}
    return [
        subprocess.Popen(
            follower_command(spec, home, address),
            env=os.environ | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(1, spec.tensor_parallel)
    ]


def _exit_with(others: list[socket.socket]) -> None:
    """They never send anything, so one that can be read has closed."""
    select.select(others, [], [])
    # If they failed to load, this rank is about to fail too, and to say why.
    time.sleep(1)
    give_up("one of them has died")

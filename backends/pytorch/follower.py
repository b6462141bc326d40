"""The program of each rank but the first: it loads its share, and repeats rank 0's calls."""

import os
import queue
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from backends.errors import BackendError
from backends.pytorch.loader import fetch
from backends.spec import ModelSpec
from backends.system import ipc


def main(fields: str, home: str, host: str, port: str, parent: str) -> None:
    spec, messages = ModelSpec.model_validate_json(fields), queue.SimpleQueue[bytes]()
    connection = _connect(host, int(port), int(parent))
    threading.Thread(target=_listen, args=[connection, messages], daemon=True).start()
    from backends.pytorch.sharding import follow

    try:
        follow(spec, fetch(spec, Path(home)), host, messages.get)
    except BackendError as error:
        sys.exit(f"rank {os.environ['RANK']}: {error}")


def _connect(host: str, port: int, parent: int) -> socket.socket:
    """Rank 0 may not be listening yet. The loop ends with whoever started this process."""
    while os.getppid() == parent:
        with suppress(OSError):
            connection = socket.create_connection((host, port))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            return connection
        time.sleep(0.5)
    sys.exit()


def _listen(connection: socket.socket, messages: "queue.SimpleQueue[bytes]") -> None:
    """Ends the process when rank 0 goes, even in the middle of a load or a step."""
    with suppress(OSError), connection.makefile("rb") as stream:
        while header := stream.read(ipc.HEADER.size):
            messages.put(stream.read(*ipc.HEADER.unpack(header)))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])

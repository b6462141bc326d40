import socket
from functools import partial

import pytest

from tests.support.server import run


@pytest.fixture
def closed_port():
    """Commands look at the settings' port, where some other server may be running."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield {"HEARTHGATE_PORT": str(held.getsockname()[1])}


@pytest.fixture
def command(closed_port):
    return partial(run, **closed_port)

import pytest

from tests.support import scripted
from tests.support.accounts import ADMIN, Holder
from tests.support.server import serving

SECOND_MODEL = """
[models.other]
source = "c/d"
backend = "scripted"
aliases = ["big"]
"""


@pytest.fixture(scope="session")
def team(tmp_path_factory):
    """Two scripted models behind --api-key. Each test makes keys of its own."""
    config = scripted.config(model='aliases = ["chat"]') + SECOND_MODEL
    with serving(tmp_path_factory.mktemp("team"), config, "--api-key", ADMIN) as server:
        yield server


@pytest.fixture(scope="session")
def admin(team):
    return Holder(team, ADMIN)


@pytest.fixture
def start(tmp_path):
    """Starts a server of the test's own, with its store in `tmp_path`."""

    def started(server="", model=""):
        config = scripted.config(server, f'aliases = ["chat"]\n{model}')
        return serving(tmp_path, config, "--api-key", ADMIN)

    return started

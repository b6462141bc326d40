import json
import os
import shutil
import subprocess

import pytest

from tests.support import cache, llama_source, scripted
from tests.support.accounts import ADMIN
from tests.support.server import serving

VERSIONS = {
    "@anthropic-ai/claude-code": "2.1.358",
    "@openai/codex": "0.177.3",
    "opencode-ai": "1.19.5",
}
PACKAGES = [f"{name}@{version}" for name, version in VERSIONS.items()]


def _install(folder):
    # Their installers link the program for this platform, and newer npm runs only those named.
    (folder / "package.json").write_text(
        json.dumps({"allowScripts": dict.fromkeys(VERSIONS, True)})
    )
    # opencode's installer runs it once, which would make folders in the real home.
    own = {f"XDG_{kind}_HOME": str(folder / "xdg") for kind in ("DATA", "CACHE", "CONFIG", "STATE")}
    quiet = ["--no-package-lock", "--no-audit", "--no-fund", "--no-update-notifier"]
    command = ["npm", "install", "--prefix", folder, *quiet, *PACKAGES]
    subprocess.run(command, env=os.environ | own, check=True)


@pytest.fixture(scope="session")
def programs(pytestconfig):
    """The folder that has the agents' commands. They take 1.1 GB."""
    if not shutil.which("npm"):
        pytest.skip("needs the program npm")
    shelf = pytestconfig.cache.mkdir("agents")
    return cache.kept(shelf, cache.key([], [], PACKAGES), _install) / "node_modules" / ".bin"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """The scripted model under Qwen3.5's template. Each byte is a token, hence the context."""
    template = json.dumps(llama_source.templates()["Qwen3.5-4B"], ensure_ascii=False)
    config = scripted.config(model=f"context = 131072\nchat_template = {template}")
    with serving(tmp_path_factory.mktemp("qwen"), config, "--api-key", ADMIN) as server:
        yield server

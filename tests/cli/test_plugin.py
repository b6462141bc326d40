import re
import subprocess
import sys

import pytest

from tests.support.server import ROOT, serving
from tests.support.wire import chat

pytestmark = pytest.mark.heavy


def test_the_documented_plug_in_installs_and_serves(tmp_path):
    package, site = tmp_path / "package", tmp_path / "site"
    package.mkdir()
    page = (ROOT / "docs" / "plugins.md").read_text()
    for name, content in re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (package / name).write_text(content)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-build-isolation"]
    subprocess.run([*install, "--target", site, package], check=True)
    (tmp_path / "poem.txt").write_text("a quick brown fox\n")
    with serving(tmp_path, "", "poem.txt", "--backend", "trigram", PYTHONPATH=str(site)) as server:
        reply = chat(server, "qu", model="poem.txt", temperature=0, n=2, logprobs=True)
        assert [choice.message.content for choice in reply.choices] == ["ick brown fox"] * 2
        assert server.client.models.retrieve("poem.txt").backend == "trigram"

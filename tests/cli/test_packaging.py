"""The installed package, in an environment that borrows only this one's dependencies."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.server import CHAT_MODEL, ROOT, serving
from tests.support.wire import chat

pytestmark = pytest.mark.heavy
PIP_INSTALL = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]


def wheel(folder):
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the working tree as it is now, less what git ignores."""
    if not shutil.which("git"):
        pytest.skip("needs the program git")
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    git = ["git", "--git-dir", folder / ".git", "--work-tree", ROOT]
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "add", "--all"], check=True, cwd=ROOT)
    subprocess.run([*git, *identity, "commit", "-qm", "test", "--no-gpg-sign"], check=True)
    return f"git+file://{folder}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_install_serves_from_a_folder_with_modules_of_the_same_names(package, tmp_path, home):
    environment = tmp_path / "venv"
    venv.create(environment)
    site = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    # The .pth files in a folder added so are not run, which keeps the checkout off the path.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install = [environment / "bin" / "python", *PIP_INSTALL, "--ignore-installed"]
    subprocess.run([*install, package(tmp_path / "package")], check=True, cwd=tmp_path)
    assert {"gateway", "backends", "schemas"} <= {path.name for path in site.iterdir()}
    assert not (site / "tests").exists()

    project = tmp_path / "project"
    project.mkdir()
    for name in ("schemas", "backends", "gateway"):
        (project / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    command = environment / "bin" / "hearthgate"
    with serving(project, "", CHAT_MODEL, home=home, command=command, PYTHONPATH="") as server:
        reply = chat(server, "What is the capital of France?", model=CHAT_MODEL, temperature=0)
    assert "Paris" in reply.choices[0].message.content

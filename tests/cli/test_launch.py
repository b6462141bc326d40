"""`hearthgate launch`, with a stand-in for the agent. tests/agents runs the real ones."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from backends.errors import ConfigError
from gateway.cli.commands import app
from gateway.cli.launch import _warn_of_context
from gateway.clients.agents import AGENTS
from gateway.clients.connection import Connection
from tests.support.accounts import ADMIN, new_key
from tests.support.server import run

REPORTS = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)])); sys.exit(7)"


@pytest.fixture
def path(tmp_path):
    for name in AGENTS:
        (tmp_path / name).write_text(f"#!{sys.executable} -IS\n{REPORTS}")
        (tmp_path / name).chmod(0o755)
    return str(tmp_path)


@pytest.fixture
def launch(team, tmp_path, monkeypatch):
    """In this process, so only for what starts no agent."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    # It would point this process's log at a stream that is closed afterwards.
    for module in ("commands", "common"):
        monkeypatch.setattr(f"gateway.cli.{module}.configure_logging", lambda *_: None)

    def invoke(*arguments, url=team.origin, key=ADMIN):
        variables = {"HEARTHGATE_URL": url, "HEARTHGATE_API_KEY": key}
        return CliRunner().invoke(
            app, ["launch", *arguments], env=variables, catch_exceptions=False
        )

    return invoke


def test_the_agent_gets_the_server_the_model_and_its_own_arguments(team, tmp_path, path):
    theirs = {"ANTHROPIC_API_KEY": "theirs", "CLAUDE_CODE_USE_BEDROCK": "1", "EDITOR": "vi"}
    flags = ["--url", team.base_url, "--api-key", ADMIN, "--model", "big"]
    own = ["--print", "--model", "a b"]
    result = run("launch", "claude", *flags, "--", *own, home=tmp_path, PATH=path, **theirs)
    arguments, variables = json.loads(result.stdout)
    assert (result.returncode, arguments) == (7, own)
    assert variables.keys() & theirs == {"EDITOR"}
    assert variables["ANTHROPIC_BASE_URL"] == team.origin
    assert variables["ANTHROPIC_AUTH_TOKEN"] == ADMIN
    assert variables["ANTHROPIC_MODEL"] == variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "big"
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "4096"
    assert "'big' has a context of 4,096 tokens, and Claude Code needs" in result.stderr


def test_what_is_printed_runs_in_a_shell_and_has_no_key(team, launch, path):
    def started(*arguments):
        printed = launch(*arguments).stdout
        assert ADMIN not in printed
        variables = {"PATH": path, "HEARTHGATE_API_KEY": ADMIN}
        done = subprocess.run(["/bin/sh", "-c", printed], env=variables, capture_output=True)
        return json.loads(done.stdout)

    arguments, variables = started("codex", "--print", "--", "it's $HOME")
    settings = tomllib.loads("\n".join(arguments[1::2]))
    provider = settings["model_providers"][settings["model_provider"]]
    assert (settings["model"], settings["model_context_window"]) == ("script", 4096)
    assert (provider["base_url"], variables[provider["env_key"]]) == (team.base_url, ADMIN)
    assert arguments[-1] == "it's $HOME"

    config = json.loads(started("opencode", "--print")[1]["OPENCODE_CONFIG_CONTENT"])
    assert config["model"] == config["small_model"] == "hearthgate/script"
    limit = config["provider"]["hearthgate"]["models"]["big"]["limit"]
    assert limit == {"context": 4096, "output": 1024}


def test_the_default_is_a_model_that_the_key_may_use(team, launch):
    key = new_key(team, models=["other"]).secret
    assert "ANTHROPIC_MODEL=other\n" in launch("claude", "--print", key=key).stdout


def test_mistakes_name_their_fix(launch):
    with pytest.raises(ConfigError, match="npm install -g @openai/codex"):
        launch("codex")
    with pytest.raises(ConfigError, match="'nobody' is not one of script, chat, other, big"):
        launch("codex", "--model", "nobody")
    with pytest.raises(ConfigError, match="HEARTHGATE_API_KEY"):
        launch("codex", key="wrong")


def test_a_projects_own_settings_cannot_send_the_agent_to_another_machine(launch, monkeypatch):
    monkeypatch.setattr("gateway.cli.client.Client._connect", lambda _: pytest.fail("connected"))
    settings = Path("config.toml")
    settings.write_text('[server]\nhost = "elsewhere.invalid"')
    with pytest.raises(ConfigError, match="give it as --url"):
        launch("claude", "--print", url=None)


@pytest.mark.parametrize(("context", "warns"), [(32768, True), (None, True), (65536, False)])
def test_a_small_or_unknown_context_gets_a_warning(capsys, context, warns):
    _warn_of_context(AGENTS["claude"], Connection("", "m", {"m": context}))
    assert bool(capsys.readouterr().err) == warns

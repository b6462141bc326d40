"""The real Claude Code, Codex and opencode, started by `hearthgate launch`."""

import json
import os
import subprocess
from typing import NamedTuple

import pytest

from gateway.apis.anthropic.decode import decode_prompt
from gateway.chat.formats.qwen_xml import QWEN_XML
from schemas.anthropic.requests import MessagesPrompt
from tests.agents.recorder import recording
from tests.support.accounts import ledger, new_key
from tests.support.scripted import say
from tests.support.server import HEARTHGATE, ROOT

pytestmark = pytest.mark.heavy

CODEX_FEATURES = "apps plugins remote_plugin daemon_auto_start daemon_updates in_app_updates"
CODEX_OFF = [f"features.{name}=false" for name in CODEX_FEATURES.split()]
CODEX_OFF += [f'otel.{kind}exporter="none"' for kind in ("", "trace_", "metrics_")]
# Its sandbox needs user namespaces, which many containers lack.
CODEX = ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
CODEX += [word for each in [*CODEX_OFF, "feedback.enabled=false"] for word in ("-c", each)]
SWITCHES = [
    *("DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"),
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
    *("OPENCODE_DISABLE_DEFAULT_PLUGINS", "OPENCODE_DISABLE_LSP_DOWNLOAD"),
]


class Agent(NamedTuple):
    start: list[str]
    resume: list[str]
    # A call that prints the file `next.txt`.
    call: tuple[str, dict]
    # A file of the user's own, which names another model on another server.
    settings: tuple[str, str]


AGENTS = {
    "claude": Agent(
        ["-p"],
        ["--continue", "-p"],
        ("Bash", {"command": "cat next.txt"}),
        (
            ".claude/settings.json",
            '{"model": "theirs", "env": {"ANTHROPIC_BASE_URL": "ELSEWHERE", '
            '"ANTHROPIC_AUTH_TOKEN": "theirs", "ANTHROPIC_MODEL": "theirs"}}',
        ),
    ),
    "codex": Agent(
        CODEX,
        [*CODEX, "resume", "--last"],
        ("exec_command", {"cmd": "cat next.txt"}),
        (
            ".codex/config.toml",
            'model = "theirs"\nmodel_provider = "theirs"\n'
            '[model_providers.theirs]\nname = "Theirs"\nbase_url = "ELSEWHERE"\n',
        ),
    ),
    "opencode": Agent(
        ["run"],
        ["run", "--continue"],
        ("bash", {"command": "cat next.txt"}),
        (
            ".config/opencode/opencode.json",
            '{"$schema": "https://opencode.ai/config.json", "model": "theirs/theirs"}',
        ),
    ),
}


def thinks(thought, then):
    return say(f"<think>\n{thought}\n</think>\n\n{then}")


class User:
    """Someone with a new home, a project and a key."""

    def __init__(self, name, folder, programs, server, recorder):
        self.name, self.server, self.recorder = name, server, recorder
        self.project = folder / "project"
        self.project.mkdir()
        # The model learns its last words from this, so only a tool that ran can end a task.
        (self.project / "next.txt").write_text(thinks("That is all.", "Finished."))
        path, text = AGENTS[name].settings
        self.settings, self.text = folder / path, text.replace("ELSEWHERE", f"{recorder.origin}/no")
        self.settings.parent.mkdir(parents=True)
        self.settings.write_text(self.text)
        self.variables = dict.fromkeys(SWITCHES, "1") | {
            "HOME": str(folder),
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "HEARTHGATE_URL": recorder.origin,
            "HEARTHGATE_API_KEY": new_key(server).secret,
            "OPENCODE_CONFIG_CONTENT": '{"share": "disabled"}',
            # opencode would fetch its library for plug-ins.
            "npm_config_offline": "true",
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), recorder.origin),
            "NO_PROXY": "127.0.0.1",
        }

    def ask(self, arguments, question):
        """What the agent printed, and the requests that it made with its tools."""
        self.recorder.exchanges.clear()
        command = [HEARTHGATE, "launch", self.name, "--", *arguments, question]
        options = {"cwd": self.project, "env": self.variables, "stdin": subprocess.DEVNULL}
        result = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        assert self.recorder.refused == []
        assert self.settings.read_text() == self.text
        return result.stdout, [each for each in self.recorder.exchanges if each.body.get("tools")]

    def counts(self, exchange):
        [row] = ledger(self.server.folder, id=exchange.request_id)
        return row["prompt_tokens"], row["cached_tokens"]


@pytest.fixture
def user(name, tmp_path, programs, qwen):
    with recording(qwen) as recorder:
        yield User(name, tmp_path, programs, qwen, recorder)


def turns(exchange):
    return json.dumps(exchange.body.get("messages") or exchange.body["input"])


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_runs_a_tool_resumes_and_reuses_the_cache(name, user):
    agent = AGENTS[name]
    question = thinks("I will look.", QWEN_XML.spell([agent.call]))
    printed, (first, second) = user.ask(agent.start, question)
    assert "Finished." in printed
    assert len(first.body["tools"]) >= 7

    printed, [resumed] = user.ask(agent.resume, thinks("Once more.", "Resumed."))
    assert "Resumed." in printed
    assert "Finished." in turns(resumed)

    printed, [new] = user.ask(agent.start, f"Another matter. {thinks('So.', 'Anew.')}")
    assert "Anew." in printed
    assert "Finished." not in turns(new)

    counts = list(map(user.counts, (first, second, resumed, new)))
    print(f"{name}: (prompt, cached) of the first, second, resumed and new turns: {counts}")
    (prompt, cached), (_, in_second), (_, in_resumed), (new_prompt, in_new) = counts
    assert cached < 100
    assert min(in_second, in_resumed) >= 0.95 * prompt
    # Claude Code puts a fifth of its prompt after the question.
    same = new_prompt - len(turns(new).partition("Another matter.")[2])
    assert in_new >= 0.95 * same > prompt / 2


@pytest.mark.parametrize("name", ["claude"])
def test_claude_code_brings_a_deferred_tool_in_and_sends_its_thought_back(name, user):
    calls = [("ToolSearch", {"query": "select:CronList"}), AGENTS[name].call]
    _, (_, second) = user.ask(["-p"], thinks("I need a tool.", QWEN_XML.spell(calls)))
    conversation = decode_prompt(MessagesPrompt.model_validate(second.body), is_upstream=False)
    names = [tool.name for tool in conversation.tools]
    assert (names[-1], "DeferredToolPlaceholder" in names) == ("CronList", False)
    assert "I need a tool." in [
        each.reasoning.strip() for each in conversation.messages if each.calls
    ]

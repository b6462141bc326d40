"""`hearthgate launch`"""

import os
import shlex
import shutil
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from backends.errors import ConfigError
from gateway.cli.client import URL, APIKey, Client, find_server
from gateway.cli.common import Config, read_settings
from gateway.cli.launch.agents import AGENTS, KEY_VARIABLE, Agent, Connection

# Given no key at all, an agent would ask for a login, or send the one that it has.
_NO_KEY = "none"


class AgentName(StrEnum):
    claude = "claude"
    codex = "codex"
    opencode = "opencode"


def launch(
    name: Annotated[AgentName, typer.Argument(metavar="claude|codex|opencode")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS ...]", help="Passed to the agent.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that can chat.")] = None,
    only_print: Annotated[
        bool, typer.Option("--print", help="Show the settings as shell commands instead.")
    ] = False,
    url: URL = None,
    api_key: APIKey = None,
    config: Config = None,
) -> None:
    """Start a coding agent against a running server. None of the agent's files is changed."""
    agent, client = AGENTS[name], _find_server(config, url, api_key)
    connection = _connect(client, model)
    _warn_of_context(agent, connection)
    setup = agent.set_up(connection)
    command = [name.value, *setup.arguments, *(arguments or [])]
    if only_print:
        print(_as_shell(agent, setup.variables, command, has_key=bool(client.key)))
        return
    if (program := shutil.which(name)) is None:
        raise ConfigError(f"`{name}` is not on the PATH; `npm install -g {agent.package}` adds it")
    kept = {key: value for key, value in os.environ.items() if key not in agent.unset}
    key = {agent.key_variable: client.key or _NO_KEY}
    os.execve(program, command, kept | setup.variables | key)


def _find_server(config: Path | None, url: str | None, api_key: str | None) -> Client:
    from gateway.http.access import is_loopback

    client = find_server(read_settings(config), url, api_key, config)
    host, is_chosen = urlsplit(client.url).hostname, config or os.environ.get("HEARTHGATE_CONFIG")
    # An agent starts in other people's projects, and runs the commands that the server tells it to.
    if not (client.is_named or is_chosen or host == "localhost" or is_loopback(host)):
        raise ConfigError(f"the settings here name {client.url}; if you trust it, give it as --url")
    return client


def _connect(client: Client, model: str | None) -> Connection:
    cards = client.get("/v1/models").get("data", [])
    sure = [card for card in cards if "chat" in card.get("capabilities", ())]
    # Nothing is known of an upstream, or of a model that is yet to be downloaded.
    unknown = [card for card in cards if not card.get("task")]
    contexts = {card["id"]: card.get("context") for card in (*sure, *unknown)}
    if not contexts:
        raise ConfigError(f"the server at {client.url} has no model that can chat for this key")
    if model is not None and model not in contexts:
        raise ConfigError(f"--model: {model!r} is not one of {', '.join(contexts)}")
    return Connection(client.url, model or next(iter(contexts)), contexts)


def _warn_of_context(agent: Agent, to: Connection) -> None:
    if to.context and to.context >= agent.least_context:
        return
    found = f"a context of {to.context:,} tokens" if to.context else "a context of unknown size"
    print(
        f"warning: the model {to.model!r} has {found}, and {agent.title} needs about "
        f"{agent.least_context:,}. Set its `context` on the server, or choose another --model.",
        file=sys.stderr,
    )


def _as_shell(agent: Agent, variables: dict[str, str], command: list[str], has_key: bool) -> str:
    """The key is named and not shown, since this text gets pasted and saved."""
    key = f'"${{{KEY_VARIABLE}:?set it to your key}}"' if has_key else _NO_KEY
    lines = [f"unset {name}" for name in agent.unset if name in os.environ]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    return "\n".join([*lines, f"export {agent.key_variable}={key}", shlex.join(command)])

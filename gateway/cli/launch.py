"""`hearthgate launch`"""

import os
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
from gateway.clients.agents import AGENTS, Agent
from gateway.clients.connection import NO_KEY, Connection, chat_contexts, seeing_models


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
        print(agent.as_shell(connection, command, filter(os.environ.__contains__, agent.unset)))
        return
    if (program := shutil.which(name)) is None:
        raise ConfigError(f"`{name}` is not on the PATH; `{agent.install}` adds it")
    kept = {key: value for key, value in os.environ.items() if key not in agent.unset}
    key = {agent.key_variable: client.key or NO_KEY}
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
    contexts = chat_contexts(cards := client.get("/v1/models").get("data", []))
    if not contexts:
        raise ConfigError(f"the server at {client.url} has no model that can chat for this key")
    if model is not None and model not in contexts:
        raise ConfigError(f"--model: {model!r} is not one of {', '.join(contexts)}")
    chosen = model or next(iter(contexts))
    return Connection(
        client.url, chosen, contexts, bool(client.key), os.environ, seeing_models(cards)
    )


def _warn_of_context(agent: Agent, to: Connection) -> None:
    if warning := agent.context_warning(to):
        print(f"warning: {warning}", file=sys.stderr)

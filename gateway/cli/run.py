"""`hearthgate run`: a chat in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from backends.errors import ConfigError
from gateway.cli.client import URL, APIKey, Client, find_server
from gateway.cli.common import Assignments, Config, Context, read_settings


def run(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model's name, a hub repo, a folder or a file.")
    ],
    prompt: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT ...]", help="Answer this, with any piped text, and end."),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    think: Annotated[
        bool | None, typer.Option("--think/--no-think", help="Default: as the model does.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="For each reply.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, max=2)] = None,
    context: Context = None,
    assignments: Assignments = None,
    url: URL = None,
    api_key: APIKey = None,
    config: Config = None,
) -> None:
    """Chat with a model: on the running server if that has it, or else with no server."""
    from gateway.cli.terminal_chat import Chat, piped_text

    question = "\n\n".join(filter(None, [" ".join(prompt or []), piped_text()]))
    if not question.strip() and (prompt or not sys.stdin.isatty()):
        raise ConfigError("there is no prompt; give one as an argument or on standard input")
    fields = {"max_tokens": max_tokens, "temperature": temperature}
    options = fields | {"reasoning_effort": {None: None, True: "medium", False: "none"}[think]}
    client = find_server(read_settings(config), url, api_key, config)
    with _serving(model, client, config, context, assignments) as (client, name):
        chat = Chat(client, {"model": name} | options, system)
        if question:
            chat.ask(question)
        else:
            chat.converse()


@contextmanager
def _serving(
    model: str,
    client: Client,
    config: Path | None,
    context: int | None,
    assignments: list[str] | None,
) -> Iterator[tuple[Client, str]]:
    """A server that has the model, and the name that it has there."""
    if (context or assignments) and client.is_named:
        raise ConfigError("--context and --set are for a model of its own, so do not go with a URL")
    if not (context or assignments) and client.get_if_there(f"/v1/models/{quote(model, safe='')}"):
        yield client, model
        return

    from gateway.cli.own_server import own_server

    with own_server(model, config, context, assignments or []) as own:
        yield own

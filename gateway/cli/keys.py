"""`hearthgate keys`"""

import re
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from backends.engine.tiers.folder import Folder
from backends.errors import ConfigError
from gateway.cli.common import Config, open_store, parse_time, read_settings, show_time, split
from gateway.cli.tables import Format, FormatOption, Row, print_rows

if TYPE_CHECKING:
    from gateway.settings import Settings
    from schemas.keys import Key, KeyTerms

app = typer.Typer(help="Hand out keys, cap them and revoke them.", no_args_is_help=True)

Terms = TypeVar("Terms", bound="KeyTerms")
Name = Annotated[str, typer.Argument(metavar="NAME")]
Admin = Annotated[bool | None, typer.Option(help="May manage keys and read everyone's usage.")]
Models = Annotated[str | None, typer.Option(metavar="A,B", help="Ids or aliases. Default: all.")]
Rpm = Annotated[str | None, typer.Option(metavar="N", help="Requests per minute.")]
Tpm = Annotated[str | None, typer.Option(metavar="N", help="Tokens per minute.")]
Concurrency = Annotated[str | None, typer.Option(metavar="N", help="Requests at once.")]
Budget = Annotated[str | None, typer.Option(metavar="TOKENS", help="Such as 5000000 or 5M.")]
Period = Annotated[
    str | None, typer.Option(metavar="PERIOD", help="total (default), day or month.")
]
Expires = Annotated[str | None, typer.Option(metavar="WHEN", help="Such as 2027-01-31 or 30d.")]

_LIMITS = ("rpm", "tpm", "concurrency", "budget")
_COLUMNS = ("name", "id", "hint", "status", "admin", "models", *_LIMITS, "budget_period")
_TIMES = ("created_at", "expires_at")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6}


@app.command()
def create(
    name: Name,
    admin: Admin = None,
    models: Models = None,
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    budget: Budget = None,
    budget_period: Period = None,
    expires: Expires = None,
    config: Config = None,
) -> None:
    """Make a key and print it. From the first key on, the server needs one for every request."""
    from gateway.accounts import keys
    from schemas.keys import NewKey

    limits = {"rpm": rpm, "tpm": tpm, "concurrency": concurrency, "budget": budget}
    terms = _terms(NewKey, limits, models, expires, name=name, admin=admin, period=budget_period)
    settings = read_settings(config)
    with open_store(settings, create=True) as store, store.writing() as connection:
        created = keys.create(connection, terms)
    _note(f"Created {created.name!r} in {store.path}. The key is not shown again.")
    _note_unknown_models(terms, settings)
    print(created.key)


@app.command()
def update(
    name: Name,
    new_name: Annotated[str | None, typer.Option("--name", help="A new name.")] = None,
    admin: Admin = None,
    models: Models = None,
    rpm: Rpm = None,
    tpm: Tpm = None,
    concurrency: Concurrency = None,
    budget: Budget = None,
    budget_period: Period = None,
    expires: Expires = None,
    config: Config = None,
) -> None:
    """Change what a key may do. The value `none` lifts a limit, the expiry or the model list."""
    from gateway.accounts import keys
    from schemas.keys import KeyTerms

    limits = {"rpm": rpm, "tpm": tpm, "concurrency": concurrency, "budget": budget}
    terms = _terms(
        KeyTerms, limits, models, expires, name=new_name, admin=admin, period=budget_period
    )
    if not terms.model_fields_set:
        raise ConfigError("nothing to change; `hearthgate keys update --help` lists the options")
    settings = read_settings(config)
    with open_store(settings) as store, store.writing() as connection:
        was_admin = keys.find(connection, name).admin
        key = keys.change(connection, name, terms)
        stored = keys.by_digest(connection).values()
    _note(f"Updated {key.name!r}.")
    if was_admin:
        _note_lockout(stored, settings)
    _note_unknown_models(terms, settings)


@app.command()
def revoke(name: Name, config: Config = None) -> None:
    """End a key for good. Its cached prompts are removed, and its usage stays in the ledger."""
    from gateway.accounts import keys

    settings = read_settings(config)
    with open_store(settings) as store, store.writing() as connection:
        key = keys.revoke(connection, name)
        stored = keys.by_digest(connection).values()
    _note(f"Revoked {key.name!r}.")
    if key.admin:
        _note_lockout(stored, settings)
    Folder(settings.server.cache_folder).revoke(key.id)


@app.command("list")
def list_keys(form: FormatOption = Format.TABLE, config: Config = None) -> None:
    """Show every key's terms, but not its secret."""
    from gateway.accounts import keys

    with open_store(read_settings(config)) as store, store.reading() as connection:
        stored = keys.by_digest(connection).values()
    rows: list[Row] = [key.model_dump() | {"status": key.status(time.time())} for key in stored]
    for row in rows if form is not Format.JSON else []:
        row["models"] = row["models"] and ",".join(row["models"])
        row |= {name: row[name] and show_time(row[name]) for name in _TIMES}
    print_rows([*_COLUMNS, *_TIMES], rows, form)


def _terms(
    kind: type[Terms],
    limits: dict[str, str | None],
    models: str | None,
    expires: str | None,
    period: str | None,
    **plain: Any,
) -> Terms:
    from pydantic import ValidationError

    given = plain | {"budget_period": period and period.strip().lower()}
    fields = {name: value for name, value in given.items() if value is not None}
    for name, text in (limits | {"models": models, "expires_at": expires}).items():
        if text is not None:
            fields[name] = None if text.strip().lower() == "none" else _parse(name, text)
    try:
        return kind(**fields)
    except ValidationError as error:
        name, reason = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
        flag = "NAME" if name == "name" else f"--{name.removesuffix('_at').replace('_', '-')}"
        raise ConfigError(f"{flag}: {reason.removeprefix('Value error, ')}") from error


def _parse(name: str, text: str) -> Any:
    if name == "models":
        return split(text)
    if name == "expires_at":
        return parse_time("--expires", text, +1)
    number = re.fullmatch(r"([0-9]{1,18}(?:[,_][0-9]{3}){0,5})([km]?)", text.strip().lower())
    if not number:
        raise ConfigError(f"--{name}: {text!r} is not a whole number such as 600, 50k or 5M")
    return int(re.sub("[,_]", "", number[1])) * _MULTIPLES[number[2]]


def _note_unknown_models(terms: "KeyTerms", settings: "Settings") -> None:
    """No error, since the server may be given its models on the command line."""
    from gateway.cli.unserved import with_additions

    settings = with_additions(settings) if terms.models else settings
    for name in terms.models or []:
        if settings.model_behind(name) is None:
            _note(f"Note: the settings have no model {name!r}, only {', '.join(settings.models)}.")


def _note_lockout(stored: Iterable["Key"], settings: "Settings") -> None:
    has_admin = any(key.admin and key.status(time.time()) == "active" for key in stored)
    if not (has_admin or settings.server.api_key):
        _note("Note: no admin key is left. `hearthgate keys create NAME --admin` makes one.")


def _note(text: str) -> None:
    print(text, file=sys.stderr)

"""`hearthgate cache`"""

import sys
from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

import typer

from backends.engine.tiers.folder import File, Folder
from backends.errors import ConfigError
from gateway.cli.common import Config, open_store, read_settings, show_time
from gateway.cli.tables import Format, FormatOption, Row, print_rows

if TYPE_CHECKING:
    from gateway.settings import Settings

app = typer.Typer(help="List and clear the prompts that are cached on disk.")

Key = Annotated[str | None, typer.Option(metavar="NAME", help="Only this key's, by name or id.")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="Only this model's.")]


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, config: Config = None) -> None:
    if context.invoked_subcommand is None:
        list_cache(config=config)
    elif config:
        raise ConfigError(f"write --config after `{context.invoked_subcommand}`")


@app.command("list")
def list_cache(
    key: Key = None, model: Model = None, form: FormatOption = Format.TABLE, config: Config = None
) -> None:
    """Show how much each key has cached for each model."""
    settings = read_settings(config)
    names, groups = _key_names(settings), defaultdict[tuple[str, str], list[File]](list)
    files = _chosen(settings, names, key, model)
    for file in files:
        groups[names.get(file.owner, file.owner), file.model].append(file)
    rows = [_row(*group, members, form) for group, members in sorted(groups.items())]
    print_rows(["key", "model", "files", "bytes", "last_used"], rows, form)
    if form is Format.TABLE:
        limit = f"{settings.server.disk_cache_size / 1e6:,.0f} MB"
        print(f"{_size(files)} of {limit} in {settings.server.cache_folder}", file=sys.stderr)


@app.command()
def clear(key: Key = None, model: Model = None, config: Config = None) -> None:
    """Remove cached prompts from the disk. The server may be running."""
    settings = read_settings(config)
    files = _chosen(settings, _key_names(settings) if key else {}, key, model)
    Folder(settings.server.cache_folder).remove(file.path for file in files)
    print(f"Removed {_size(files)} from {settings.server.cache_folder}.", file=sys.stderr)


def _chosen(
    settings: "Settings", names: dict[str, str], key: str | None, model: str | None
) -> list[File]:
    files = list(Folder(settings.server.cache_folder).files())
    if model is not None:
        served = settings.model_behind(model)
        label = served.parsed_source.name if served else model
        files = [file for file in files if file.model == label]
        if not (served or files):
            raise ConfigError(f"--model: there is no {model!r} in the settings or in the cache")
    if key is not None:
        files = [file for file in files if key in (file.owner, names.get(file.owner))]
        if not (files or key in names or key in names.values()):
            raise ConfigError(f"--key: there is no {key!r}")
    return files


def _key_names(settings: "Settings") -> dict[str, str]:
    from gateway.accounts import keys
    from gateway.store.database import FILE_NAME

    if not (settings.server.database or (settings.server.home / FILE_NAME).exists()):
        return {}
    with open_store(settings) as store, store.reading() as connection:
        return keys.names(connection)


def _row(key: str, model: str, files: list[File], form: Format) -> Row:
    used = int(max(file.used_at for file in files))
    return {
        "key": key,
        "model": model,
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "last_used": used if form is Format.JSON else show_time(used),
    }


def _size(files: list[File]) -> str:
    return f"{sum(file.size for file in files) / 1e6:,.1f} MB"

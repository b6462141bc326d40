"""`hearthgate list`, `ps`, `show`, `rm` and `reload`"""

import json
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from backends.errors import ConfigError
from gateway.cli.client import URL, APIKey, Client, find_server
from gateway.cli.common import Config, read_settings
from gateway.cli.tables import Format, FormatOption, Row, print_rows, printable

if TYPE_CHECKING:
    from gateway.settings import Settings

_LISTED = ("name", "source", "task", "quantization", "size", "context", "state", "from")
_RUNNING = (
    *("name", "state", "device", "memory", "gpu_memory", "context"),
    *("running", "queued", "idle_seconds"),
)
_SIZES = {"size": "bytes", "memory": "memory_bytes", "gpu_memory": "gpu_bytes"}
_SHOWN = (
    *("id", "aliases", "source", "state", "error", "task", "capabilities", "architecture"),
    *("parameters", "quantization", "size", "context", "dimensions", "tool_format", "thinking"),
    *("backend", "device", "memory", "gpu_memory", "adapters"),
)


def list_models(
    form: FormatOption = Format.TABLE,
    url: URL = None,
    api_key: APIKey = None,
    config: Config = None,
) -> None:
    """Show the models that are offered, and any others that take room on this disk."""
    from gateway.cli import unserved

    settings = read_settings(config)
    client = find_server(settings, url, api_key, config)
    status = client.get_if_there("/admin/models") or unserved.status(settings)
    rows = [row for model in status["data"] for row in _rows_of(model)]
    rows += [{"name": a["id"], "state": a["status"], "from": "added"} for a in status["adding"]]
    left_out = status["not_served"].items()
    rows += [{"name": name, "state": f"left out: {why}", "from": "added"} for name, why in left_out]
    if not client.is_named:
        unused = unserved.unused_sources(settings, status["data"]).items()
        rows += [{"source": source, "size": size, "from": "disk"} for source, size in unused]
    _print(_LISTED, rows, form)


def ps(
    form: FormatOption = Format.TABLE,
    url: URL = None,
    api_key: APIKey = None,
    config: Config = None,
) -> None:
    """Show the models that a running server has in memory."""
    status = find_server(read_settings(config), url, api_key, config).get("/admin/models")
    rows = [
        _named(model)
        | {"running": model["active_requests"], "queued": model["queued_requests"]}
        | {"idle_seconds": None if model["idle_seconds"] is None else int(model["idle_seconds"])}
        for model in status["data"]
        if model["state"] not in ("unloaded", "failed") and model["backend"] != "openai"
    ]
    rows += [{"name": each["id"], "state": each["status"]} for each in status["adding"]]
    _print(_RUNNING, rows, form)


def show(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="A model's name or source.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")] = False,
    url: URL = None,
    api_key: APIKey = None,
    config: Config = None,
) -> None:
    """Show what a model is, what it can do, and its settings. Nothing is loaded or downloaded."""
    from gateway.cli import unserved

    settings = read_settings(config)
    client = find_server(settings, url, api_key, config)
    model = client.get_if_there(_path_of(name)) or unserved.model_status(settings, name)
    if as_json:
        print(json.dumps(model, indent=2))
        return
    row = _with_units(_named(model)) | {"adapters": [each["name"] for each in model["adapters"]]}
    facts = [(label, row[label]) for label in _SHOWN if row.get(label)]
    facts += [("plan", reason) for reason in (model["plan"] or {}).get("reasons", [])]
    facts += [("settings", f"{k} = {json.dumps(v)}") for k, v in model["settings"].items()]
    for label, value in facts:
        text = ", ".join(value) if isinstance(value, list) else value
        print(f"{label:<13} {printable(text) if isinstance(text, str) else f'{text:,}'}")


def rm(
    names: Annotated[list[str], typer.Argument(metavar="MODEL ...", help="Names or sources.")],
    keep_files: Annotated[bool, typer.Option("--keep-files", help="Free no disk space.")] = False,
    url: URL = None,
    api_key: APIKey = None,
    config: Config = None,
) -> None:
    """Remove models, and delete what was downloaded or converted for them. Your own files stay."""
    settings = read_settings(config)
    client = find_server(settings, url, api_key, config)
    for name in names:
        print(printable(_remove(name, not keep_files, client, settings)))


def reload(url: URL = None, api_key: APIKey = None, config: Config = None) -> None:
    """Make a running server apply its changed settings file, without dropping a request."""
    from schemas.admin import Reloaded

    try:
        settings = read_settings(config)
    except ConfigError as error:
        raise ConfigError(f"{error}. The server keeps its old settings") from error
    client = find_server(settings, url, api_key, config)
    report = Reloaded.model_validate(client.call("POST", "/admin/reload"))
    print("\n".join(map(printable, report.lines())))
    raise typer.Exit(int(bool(report.failed)))


def _remove(name: str, with_files: bool, client: Client, settings: "Settings") -> str:
    from gateway.cli import unserved

    served = client.get_if_there("/admin/models")
    status = served or unserved.status(settings)
    may_be_a_source = not (client.is_named or name in _names_in(status))
    if source := may_be_a_source and unserved.unused_source(settings, name, status["data"]):
        freed, outcome = unserved.free(settings, source, status["data"], with_files), "deleted"
    elif served:
        path = f"{_path_of(name)}?files={json.dumps(with_files)}"
        freed, outcome = client.call("DELETE", path)["freed_bytes"], "removed"
    else:
        freed, outcome = unserved.remove(settings, name, with_files)
    return f"{name}: {outcome}; {_size(freed) if freed else 'no disk space'} freed"


def _names_in(status: Row) -> set[str]:
    rows = (row for model in status["data"] for row in _rows_of(model))
    return {row["name"] for row in rows} | set(status["not_served"])


def _path_of(name: str) -> str:
    return f"/admin/models/{quote(name, safe='')}"


def _named(model: Row) -> Row:
    return model | {"name": model["id"]} | {ours: model[its] for ours, its in _SIZES.items()}


def _rows_of(model: Row) -> list[Row]:
    of = model["id"]
    return [
        _named(model) | {"from": "added" if model["is_added"] else "settings"},
        *({"name": alias, "state": f"another name for {of}"} for alias in model["aliases"]),
        *(
            {"name": each["name"], "source": each["path"], "state": f"an adapter of {of}"}
            for each in model["adapters"]
        ),
    ]


def _print(columns: tuple[str, ...], rows: list[Row], form: Format) -> None:
    rows = [dict.fromkeys(columns) | row for row in rows]
    print_rows(columns, list(map(_with_units, rows)) if form is Format.TABLE else rows, form)


def _with_units(row: Row) -> Row:
    return row | {name: _size(row[name]) if row.get(name) else None for name in _SIZES}


def _size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)

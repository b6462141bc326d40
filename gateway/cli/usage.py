"""`hearthgate usage`"""

import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any

import typer

from backends.errors import ConfigError
from gateway.cli.common import Config, open_store, parse_time, read_settings, split
from gateway.cli.tables import Format, FormatOption, Row, print_rows

if TYPE_CHECKING:
    from gateway.settings import Settings

_GROUPS = ("day", "key", "model", "user")
_WHEN = "A date or time in UTC, or a span back from now such as 7d."


def usage(
    by: Annotated[
        str, typer.Option(metavar="A,B", help="Any of day, key, model and user.")
    ] = "day,key,model",
    since: Annotated[str, typer.Option(metavar="WHEN", help=_WHEN)] = "30d",
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Not included.")] = None,
    key: Annotated[str | None, typer.Option(metavar="A,B", help="Only these keys.")] = None,
    model: Annotated[str | None, typer.Option(metavar="A,B", help="Only these models.")] = None,
    form: FormatOption = Format.TABLE,
    config: Config = None,
) -> None:
    """Show who used what, with its cost where a model has `prices`."""
    from gateway.accounts import keys
    from gateway.accounts.reports import COUNTS, Report, totals
    from gateway.cli.unserved import with_additions
    from gateway.store.tables import AUDIO_COUNTS, DAY

    groups = list(dict.fromkeys(split(by.lower())))
    for group in set(groups) - set(_GROUPS):
        raise ConfigError(f"--by: there is no {group!r}; choose from {', '.join(_GROUPS)}")
    start = parse_time("--since", since, -1)
    end = parse_time("--until", until, -1) if until else (int(time.time()) // DAY + 1) * DAY
    if end <= start:
        raise ConfigError("--since must be before --until, which is now by default")
    settings = with_additions(read_settings(config))
    # Prices are by model, so that is always kept apart until the cost is known.
    columns = ["model", *["key_id"] * ("key" in groups), *["end_user"] * ("user" in groups)]
    with open_store(settings) as store, store.reading() as connection:
        names = keys.names(connection)
        filters = _filters(key, model, names, settings)
        report = Report(start, end, DAY if "day" in groups else None, columns, filters)
        rows = [_labelled(row, names, settings) for row in totals(connection, report)]
    has_audio = any(row[name] for row in rows for name in AUDIO_COUNTS)
    sums = [name for name in COUNTS if has_audio or name not in AUDIO_COUNTS]
    sums += ["cost"] * any(each.prices for each in settings.models.values())
    rows = _fold(rows, groups, sums)
    if form is Format.TABLE and groups and len(rows) > 1:
        rows.append(dict.fromkeys(groups, "") | {groups[0]: "total"} | _fold(rows, [], sums)[0])
    print_rows([*groups, *sums], rows, form)


def _filters(
    key: str | None, model: str | None, names: dict[str, str], settings: "Settings"
) -> dict[str, Collection[str]]:
    from gateway.accounts.keys import ids_for

    filters: dict[str, Collection[str]] = {}
    if key is not None:
        wanted = [key] if key in names.values() else split(key)
        for unknown in set(wanted) - names.keys() - set(names.values()):
            raise ConfigError(f"--key: there is no key {unknown!r}")
        filters["key_id"] = ids_for(names, wanted)
    if model is not None:
        ids = settings.ids_by_name
        filters["model"] = [each for name in split(model) for each in (name, ids.get(name, name))]
    return filters


def _labelled(row: Row, names: dict[str, str], settings: "Settings") -> Row:
    model = settings.model_behind(row["model"])
    tokens = row["prompt_tokens"], row["cached_tokens"], row["completion_tokens"]
    audio = row["audio_seconds"], row["characters"]
    return row | {
        "day": time.strftime("%Y-%m-%d", time.gmtime(row["bucket"])),
        "key": names.get(row.get("key_id", ""), row.get("key_id")),
        "user": row.get("end_user"),
        "cost": model.prices.cost(*tokens, *audio) if model and model.prices else None,
    }


def _fold(rows: list[Row], groups: list[str], sums: list[str]) -> list[Row]:
    folded: dict[tuple[Any, ...], Row] = {}
    for row in rows:
        total = folded.setdefault(tuple(row[name] for name in groups), dict.fromkeys(sums))
        for name in sums:
            if row[name] is not None:
                total[name] = round((total[name] or 0) + row[name], 9)
    return [dict(zip(groups, at, strict=True)) | total for at, total in sorted(folded.items())]

"""What the subcommands share."""

import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from backends.errors import ConfigError
from backends.system.logs import configure_logging

if TYPE_CHECKING:
    from gateway.settings import Settings
    from gateway.store.database import Store

Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Settings file. Default: ./config.toml.")
]
Context = Annotated[
    int | None,
    typer.Option(
        metavar="TOKENS",
        min=8,
        max=2**24,
        help="For several models, a limit. Default: the most that was trained for and fits.",
    ),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="[ID:]KEY=VALUE",
        help="Any setting of a model, such as kv_cache=int8. May be repeated.",
    ),
]
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def read_settings(
    config: Path | None,
    models: list[str] | None = None,
    context: int | None = None,
    assignments: list[str] | None = None,
    **flags: Any,
) -> "Settings":
    from gateway.settings.loading import load_settings
    from gateway.settings.overrides import override

    settings = override(load_settings(config, models or [], **flags), context, assignments or [])
    configure_logging(settings.server.log_level, settings.server.log_format)
    return settings


@contextmanager
def open_store(settings: "Settings", *, create: bool = False) -> Iterator["Store"]:
    from gateway.errors import GatewayError
    from gateway.store.database import FILE_NAME, check_store, connect

    if not (create or settings.server.database or check_store(settings.server.home / FILE_NAME)):
        raise ConfigError(
            f"there are no keys or usage in {settings.server.home} yet; if the server has another "
            "home, give its --config or HEARTHGATE_HOME"
        )
    try:
        with closing(connect(settings.server)) as store:
            yield store
            store.mark_keys()
    except GatewayError as error:
        raise ConfigError(str(error)) from error


def split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def parse_time(flag: str, text: str, direction: int) -> int:
    """A span such as 30d counts from now, forwards or backwards by `direction`."""
    text = text.strip()
    if span := re.fullmatch(r"([0-9]{1,5}) ?([smhdw])", text.lower()):
        return int(time.time()) + direction * int(span[1]) * _UNITS[span[2]]
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        forms = "2027-01-31, 2027-01-31T18:00+01:00, or a span such as 90m, 12h, 30d or 2w"
        raise ConfigError(f"{flag}: {text!r} is not a time; write {forms}") from None
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def show_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(second))

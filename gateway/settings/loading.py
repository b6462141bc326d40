"""Builds the settings from flags, then `HEARTHGATE_*` variables, then the file."""

import difflib
import logging
import os
import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from backends.artifacts.sources import Source
from backends.errors import ConfigError, LoadError
from backends.registry import Loader, loader_named
from backends.system.files import read_text
from gateway.settings import (
    DEFAULT_MODELS,
    ClusterSettings,
    Defaults,
    ModelSettings,
    Prices,
    ServerSettings,
    Settings,
)

log = logging.getLogger(__name__)

Table = dict[str, Any]

_SECTIONS = ("server", "models", "cluster")
_MODEL_KEYS = [
    *ModelSettings.model_fields,
    *(f"defaults.{each}" for each in Defaults.model_fields),
    *(f"prices.{each}" for each in Prices.model_fields),
]
# What pasting from a page or a file manager brings along.
_TOML_HINTS = {
    r'"[A-Za-z]:\\': "put a Windows path in single quotes",
    "\u00a0": "replace its non-breaking spaces",
    "[\u201c\u201d]": "replace its curly quotes",
    "```": "remove its ``` lines",
}


def load_settings(file: Path | None = None, models: Sequence[str] = (), **flags: Any) -> Settings:
    """`models` are ids from the file or sources. With none, the file's models are all served."""
    path, document = _read_document(file)
    server = _server_settings(path, _table(document, "server", path), flags)
    tables = _table(document, "models", path)
    configured = {
        name: _model_settings(path, name, _table(tables, name, path), server.backend)
        for name in tables
    }
    available = configured or {
        name: ModelSettings(**table) for name, table in DEFAULT_MODELS.items()
    }
    chosen = _choose(models, available) if models else available
    for model in chosen.values():
        # The flag and the variable beat a model's own choice; the file's default does not.
        is_forced = _overridden("backend", flags) and not model.is_upstream
        if server.backend and (model.backend == "auto" or is_forced):
            model.backend = server.backend
    _check_names(chosen)
    _check_fallbacks(available)
    cluster = _cluster_settings(path, _table(document, "cluster", path))
    return Settings(server=server, models=chosen, cluster=cluster)


def settings_file(file: Path | None) -> Path | None:
    """The file that the settings come from, unless there is none or it sets nothing."""
    named = file or os.environ.get("HEARTHGATE_CONFIG")
    path = Path(named or "config.toml").expanduser().absolute()
    document = _parse(path, read_text(path)) if named or path.is_file() else {}
    return path if any(key.lower() in _SECTIONS for key in document) else None


def _read_document(file: Path | None) -> tuple[Path, Table]:
    named = file or os.environ.get("HEARTHGATE_CONFIG")
    path = Path(named or "config.toml").expanduser()
    if not named and not path.is_file():
        return path, {}
    document = _parse(path, read_text(path))
    if not named and document and not any(key.lower() in _SECTIONS for key in document):
        # Many other programs keep a file of this name.
        log.warning("ignoring %s, which has no [server] or [models] section", path)
        return path, {}
    for key in document.keys() - set(_SECTIONS):
        raise ConfigError(f"{path}: {_unknown(key, _SECTIONS)}")
    return path, document


def _parse(path: Path, text: str) -> Table:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hints = [hint for sign, hint in _TOML_HINTS.items() if re.search(sign, text)]
        raise ConfigError("; ".join([f"{path} is not valid TOML: {error}", *hints])) from error


def _table(parent: Table, key: str, path: Path) -> Table:
    table = parent.get(key, {})
    if not isinstance(table, dict):
        raise ConfigError(
            f"{path}: `{key}` is misplaced; the sections are [server], [models.ID] and [cluster]"
        )
    return table


def _overridden(name: str, flags: Table) -> str | None:
    """The flag or variable that sets `name`, if one does."""
    if flags.get(name) is not None:
        return f"--{name.replace('_', '-')}"
    variable = f"HEARTHGATE_{name.upper()}"
    return variable if os.environ.get(variable) else None


def _server_settings(path: Path, table: Table, flags: Table) -> ServerSettings:
    for key in table.keys() - ServerSettings.model_fields.keys():
        raise ConfigError(f"{path}: [server] {_unknown(key, ServerSettings.model_fields)}")
    for key in ("home", "adapter_dir", "preset_dir", "model_dir"):
        if isinstance(table.get(key), str):
            table = table | {key: path.parent / Path(table[key]).expanduser()}
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return ServerSettings(**table | EnvSettingsSource(ServerSettings)() | given)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        where = _overridden(name, flags) or f"{path}: [server] `{name}`"
        raise ConfigError(f"{where}: {_reason(error)}") from error


def _cluster_settings(path: Path, table: Table) -> ClusterSettings:
    for key in table.keys() - ClusterSettings.model_fields.keys():
        raise ConfigError(f"{path}: [cluster] {_unknown(key, ClusterSettings.model_fields)}")
    try:
        return ClusterSettings(**table)
    except ValidationError as error:
        raise ConfigError(f"{path}: [cluster] `address`: {_reason(error)}") from error


def _model_settings(path: Path, name: str, table: Table, backend: str | None) -> ModelSettings:
    for key, inner in table.items():
        if isinstance(inner, dict) and "source" in inner:
            raise ConfigError(f'{path}: an id with a dot needs quotes: [models."{name}.{key}"]')
    try:
        loader = _owner_of_other_keys(table, backend)
        model = ModelSettings.model_validate(table)
        if loader:
            loader.validate(model)
    except LoadError as error:
        raise ConfigError(f"{path}: [models.{name}] {error}") from error
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and is the more useful to hear of.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        key = ".".join(map(str, problem["loc"]))
        reason = (
            _unknown(key, _MODEL_KEYS)
            if problem["type"] == "extra_forbidden"
            else f"`{key}`: {_reason(error)}".removeprefix("``: ")
        )
        raise ConfigError(f"{path}: [models.{name}] {reason}") from error
    if not model.is_upstream:
        model.source = _beside(path, model.source)
    model.draft_model = model.draft_model and _beside(path, model.draft_model)
    if model.chat_template is not None and "{" not in model.chat_template:
        model.chat_template = read_text(path.parent / Path(model.chat_template).expanduser())
    return model


def _owner_of_other_keys(table: Table, default_backend: str | None) -> Loader | None:
    """Keys that the gateway does not know are the backend's. Only then is it imported here."""
    name = str(table.get("backend", "auto")).strip().lower()
    name = default_backend or name if name == "auto" else name
    others = table.keys() - ModelSettings.model_fields.keys()
    loader = loader_named(name) if others and name not in ("auto", "openai") else None
    own = loader.settings_type.model_fields if loader else {}
    for key in others - own.keys():
        raise LoadError(_unknown(key, [*_MODEL_KEYS, *own]))
    return loader


def _beside(file: Path, source: str) -> str:
    """Paths are relative to the file, so that it works from any folder."""
    beside = Source.parse(str(file.parent.absolute() / Path(source.strip()).expanduser()))
    if beside.path.exists() or Source.parse(source).is_local:
        return beside.location + (f":{beside.quant}" if beside.quant else "")
    return source


def _choose(names: Sequence[str], available: dict[str, ModelSettings]) -> dict[str, ModelSettings]:
    chosen: dict[str, ModelSettings] = {}
    for name in dict.fromkeys(names):
        if name in available:
            chosen[name] = available[name]
            continue
        if not name.strip():
            raise ConfigError("a model's name is empty")
        source = Source.parse(name)
        short = (
            f"{source.name}:{source.quant}"
            if source.name in chosen and source.quant
            else source.name
        )
        chosen[name if short in chosen else short] = ModelSettings(source=name)
    return chosen


def _check_names(models: dict[str, ModelSettings]) -> None:
    owners = {name: name for name in models}
    for name, model in models.items():
        for alias in (*model.aliases, *model.adapters):
            taken = alias in model.adapters and alias in owners
            if owners.setdefault(alias, name) != name or taken:
                raise ConfigError(f"the name {alias!r} is given to both {owners[alias]} and {name}")


def _check_fallbacks(models: dict[str, ModelSettings]) -> None:
    names = {each for id_, m in models.items() for each in (id_, *m.aliases, *m.adapters)}
    for id_, model in models.items():
        for name in set(model.fallbacks) - names:
            raise ConfigError(f"[models.{id_}] `fallbacks` names {name!r}, which is not a model")


def _unknown(key: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(key.lower(), list(known), n=1)
    advice = f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(known)}"
    return f"unknown key `{key}`; {advice}"


def _reason(error: ValidationError) -> str:
    return error.errors()[0]["msg"].removeprefix("Value error, ")

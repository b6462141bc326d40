"""Applies `--context` and `--set` to the models that a command was given."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from backends.errors import ConfigError
from gateway.settings import ModelSettings, Settings
from gateway.settings.loading import Table, _check_names, _model_settings

_FLAG = Path("--set")


def override(settings: Settings, context: int | None, assignments: Sequence[str]) -> Settings:
    """Each assignment is KEY=VALUE for every model, or ID:KEY=VALUE for one."""
    changes: dict[str, Table] = {name: {} for name in settings.models}
    if context is not None:
        # One number seldom suits both a chat model and an embedder, so for several it is a limit.
        limit = {"context": None, "max_context": context}
        for table in changes.values():
            table |= limit if len(changes) > 1 else {"context": context}
    for assignment in assignments:
        name, key, value = _parse(assignment)
        if name and name not in changes:
            raise ConfigError(f"--set: there is no model {name!r}, only {', '.join(changes)}")
        for each in [name] if name else changes:
            changes[each] = _merged(changes[each], _nested(key, value))
    models = {name: _changed(name, model, changes[name]) for name, model in settings.models.items()}
    _check_names(models)
    settings.models.update(models)
    return settings


def _parse(assignment: str) -> tuple[str, str, Any]:
    target, equals, text = assignment.partition("=")
    name, _, key = target.strip().rpartition(":")
    if not (equals and key):
        forms = "KEY=VALUE or ID:KEY=VALUE, such as kv_cache=int8"
        raise ConfigError(f"--set: {assignment!r} should be {forms}")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        # The shell has taken the quotes that TOML wants around text.
        value = text.strip()
    return name, key.replace("-", "_"), value


def _nested(key: str, value: Any) -> Table:
    outer, dot, inner = key.partition(".")
    return {outer: {inner: value} if dot else value}


def _merged(table: Table, changes: Table) -> Table:
    """`defaults.top_p` must leave `defaults.temperature` as it is."""
    return table | {
        key: table[key] | value if type(value) is type(table.get(key)) is dict else value
        for key, value in changes.items()
    }


def _changed(name: str, model: ModelSettings, changes: Table) -> ModelSettings:
    if not changes:
        return model
    table = _merged(model.model_dump(exclude_unset=True), changes)
    return _model_settings(_FLAG, name, table, None)

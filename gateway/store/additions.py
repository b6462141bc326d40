"""The models, copies and adapters that admins have added while serving."""

from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, delete, insert, select

from gateway.errors import GatewayError, quoted
from gateway.store.ids import new_id
from gateway.store.tables import additions

Kind = Literal["model", "copy", "adapter"]
# Of each kind.
MOST = 1024


class Addition(NamedTuple):
    name: str
    id: str
    kind: Kind
    # The id of a copy's or an adapter's model.
    base: str | None
    settings: dict[str, Any]


def new(name: str, kind: Kind, settings: dict[str, Any], base: str | None = None) -> Addition:
    return Addition(name, new_id(""), kind, base, settings)


def read(connection: Connection) -> list[Addition]:
    """Oldest first."""
    rows = connection.execute(select(additions))
    return sorted((Addition(*row) for row in rows), key=lambda each: each.id)


def ids(connection: Connection) -> set[str]:
    """They differ after any change."""
    return set(connection.scalars(select(additions.c.id)))


def put(connection: Connection, addition: Addition, may_replace: bool = False) -> None:
    others = read(connection)
    taken = next((each for each in others if each.name == addition.name), None)
    if taken and not (may_replace and taken.kind == addition.kind):
        message = f"The {taken.kind} {quoted(taken.name)} has been added already. Remove it first."
        raise GatewayError(message, kind="conflict", code="name_in_use")
    if not taken and sum(each.kind == addition.kind for each in others) >= MOST:
        raise GatewayError(f"At most {MOST:,} of these can be added. Remove one.")
    _delete(connection, addition.name)
    connection.execute(insert(additions), addition._asdict())


def remove(connection: Connection, name: str, with_dependants: bool = True) -> None:
    """A model's adapters go with it. If it has copies, the first takes its place."""
    rows = read(connection)
    _delete(connection, name)
    model = next((each for each in rows if (each.name, each.kind) == (name, "model")), None)
    if model is None or not with_dependants:
        return
    connection.execute(delete(additions).where(additions.c.base == name))
    if copies := [each.name for each in rows if (each.base, each.kind) == (name, "copy")]:
        put(connection, new(copies[0], "model", model.settings | {"aliases": []}))
        for other in copies[1:]:
            put(connection, new(other, "copy", {}, copies[0]))


def _delete(connection: Connection, name: str) -> None:
    connection.execute(delete(additions).where(additions.c.name == name))

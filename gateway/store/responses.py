"""Stored responses. Each points to all of its history, so that deleting one breaks no other.

A response is two texts of JSON lines. `input` has a line for each item that led to it. `body` has
one for the response without its output, and then one for each item of that.
"""

import asyncio
import time
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, insert, select, update

from gateway.store import pieces, quota
from gateway.store.files import PAUSE_SECONDS
from gateway.store.pieces import Piece, Trees
from gateway.store.tables import responses
from gateway.store.threaded import ThreadedStore

# After this long, what was written of a response that never became whole is deleted.
_UNFINISHED_SECONDS = 3600


class Roots(NamedTuple):
    body: bytes
    input: bytes


class Packed(NamedTuple):
    id: str
    key_id: str
    roots: Roots
    pages: list[list[Piece]]


def pack(id_: str, key_id: str, body: Iterable[bytes], items: Iterable[bytes]) -> Packed:
    """All the work that grows with a response, other than writing it."""
    trees = Trees(key_id)
    return Packed(id_, key_id, Roots(trees.add(body), trees.add(items)), trees.pages())


async def save(store: ThreadedStore, packed: Packed, seconds: int) -> None:
    """A page to a transaction. It has been paid for, so no quota refuses it."""
    first, *later = packed.pages
    await store.write(_begin, packed, first, None if later else seconds)
    for page in later:
        if await store.read(pieces.missing, page):
            await asyncio.sleep(PAUSE_SECONDS)
            await store.write(_add, packed.key_id, page)
    if later:
        await store.write(_publish, packed.id, seconds)


def _begin(connection: Connection, packed: Packed, page: list[Piece], seconds: int | None) -> None:
    """With no `seconds`, more pages follow."""
    row = {"id": packed.id, "key_id": packed.key_id, "is_whole": seconds is not None}
    expires_at = int(time.time()) + (seconds or _UNFINISHED_SECONDS)
    connection.execute(insert(responses), row | packed.roots._asdict() | {"expires_at": expires_at})
    _add(connection, packed.key_id, page, quota.ROW_BYTES)


def _add(connection: Connection, key_id: str, page: list[Piece], more_bytes: int = 0) -> None:
    quota.charge(connection, key_id, pieces.write(connection, key_id, page) + more_bytes)


def _publish(connection: Connection, id_: str, seconds: int) -> None:
    values = {"is_whole": True, "expires_at": int(time.time()) + seconds}
    connection.execute(update(responses).where(responses.c.id == id_).values(values))


def find(connection: Connection, key_id: str, id_: str) -> Roots | None:
    query = select(responses.c.body, responses.c.input).where(_visible(key_id, id_))
    row = connection.execute(query).first()
    return None if row is None else Roots._make(row)


def remove(connection: Connection, key_id: str, id_: str) -> bool:
    """`pieces.remove_some_loose` does the rest."""
    return _remove(connection, _visible(key_id, id_))


def remove_some_expired(connection: Connection) -> bool:
    """False once there are none."""
    expired = select(responses.c.id).where(responses.c.expires_at <= time.time()).limit(100)
    return pieces.remove_some_loose(connection) or _remove(connection, responses.c.id.in_(expired))


def _remove(connection: Connection, which: ColumnElement[bool]) -> bool:
    columns = responses.c.key_id, responses.c.body, responses.c.input
    rows = connection.execute(delete(responses).where(which).returning(*columns)).all()
    pieces.let_go(connection, [root for row in rows for root in (row.body, row.input)])
    for row in rows:
        quota.charge(connection, row.key_id, -quota.ROW_BYTES)
    return bool(rows)


def _visible(key_id: str, id_: str) -> ColumnElement[bool]:
    own = (responses.c.id == id_) & (responses.c.key_id == key_id)
    return own & responses.c.is_whole & (responses.c.expires_at > time.time())

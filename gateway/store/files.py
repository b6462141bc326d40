"""Files, in parts, so that neither memory nor one transaction has to hold a whole one."""

import io
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select, update

from gateway.errors import GatewayError, StoreError, quoted
from gateway.store import quota
from gateway.store.database import Store
from gateway.store.ids import new_id
from gateway.store.pages import paged
from gateway.store.tables import DAY, file_parts, files
from schemas.common import Page
from schemas.openai.batches import File, FileQuery

PART_BYTES = 2**20
# Between two of many writes, for other programs: SQLite gives its lock to whoever asks first.
PAUSE_SECONDS = 0.02
# Of one key, when it uploads.
MAX_FILES = 10_000


def write_hidden(
    store: Store,
    key_id: str,
    name: str,
    purpose: str,
    data: Iterable[bytes],
    most_bytes: int | None = None,
) -> File:
    """No one sees it before `publish`, and if that never comes it is deleted.

    `most_bytes` is the key's quota, where that applies.
    """
    now, id_ = int(time.time()), new_id("file-")
    row = {"id": id_, "filename": name, "purpose": purpose, "created_at": now}
    with store.writing() as connection:
        connection.execute(insert(files).values(**row, key_id=key_id, expires_at=now + DAY))
        quota.charge(connection, key_id, quota.ROW_BYTES)
    size = 0
    with discarded_on_failure(store, id_):
        for number, part in enumerate(_in_parts(data)):
            size += len(part)
            time.sleep(PAUSE_SECONDS if number else 0)
            with store.writing() as connection:
                if most_bytes is not None:
                    quota.check(connection, key_id, len(part), most_bytes)
                connection.execute(insert(file_parts).values(file_id=id_, number=number, data=part))
                quota.charge(connection, key_id, len(part))
    return File.model_validate(row | {"bytes": size, "expires_at": None})


@contextmanager
def discarded_on_failure(store: Store, id_: str) -> Iterator[None]:
    """At once, since it may be what has filled the disk."""
    try:
        yield
    except Exception:
        with suppress(StoreError):
            while True:
                with store.writing() as connection:
                    if not _remove_some(connection, files.c.id == id_, files.c.bytes.is_(None)):
                        break
        raise


def publish(connection: Connection, file: File, seconds: int) -> File:
    values = {"bytes": file.bytes, "expires_at": int(time.time()) + seconds}
    connection.execute(update(files).where(files.c.id == file.id).values(values))
    return file.model_copy(update=values)


def check_room(connection: Connection, key_id: str, size: int, most_bytes: int) -> None:
    quota.check(connection, key_id, quota.ROW_BYTES + size, most_bytes)
    if connection.scalars(select(func.count()).where(_visible(key_id))).one() >= MAX_FILES:
        raise GatewayError(f"A key can store {MAX_FILES} files. Delete some.", code="storage_full")


def find(connection: Connection, key_id: str, id_: str) -> File:
    query = select(files).where(_visible(key_id), files.c.id == id_)
    if (row := connection.execute(query).mappings().first()) is None:
        message = f"There is no file {quoted(id_)} for this key; it may have expired."
        raise GatewayError(message, kind="not_found", code="file_not_found")
    return File.model_validate(row)


def listed(connection: Connection, key_id: str, page: FileQuery) -> Page[File]:
    query = select(files).where(_visible(key_id))
    query = query.where(files.c.purpose == page.purpose) if page.purpose else query
    rows = connection.execute(paged(query, page)).mappings()
    return Page[File].of(list(map(File.model_validate, rows)), page.limit)


def read(store: Store, file: File) -> Iterator[bytes]:
    for number in range(-(-file.bytes // PART_BYTES)):
        wanted = file_parts.c.file_id == file.id, file_parts.c.number == number
        with store.reading() as connection:
            part = connection.scalar(select(file_parts.c.data).where(*wanted))
        if part is None:
            raise GatewayError(
                f"The file {file.id} was deleted.", kind="not_found", code="file_not_found"
            )
        yield part


def opened(store: Store, file: File) -> io.BufferedReader:
    return io.BufferedReader(_Reader(read(store, file)), PART_BYTES)


def hide(connection: Connection, key_id: str, id_: str) -> None:
    """`remove_some_expired` does the rest."""
    found = files.c.id == find(connection, key_id, id_).id
    connection.execute(update(files).where(found).values(bytes=None, expires_at=0))


def remove_some_expired(connection: Connection) -> bool:
    """False once there are none."""
    return _remove_some(connection, files.c.expires_at <= time.time())


def _remove_some(connection: Connection, *which: ColumnElement[bool]) -> bool:
    file = connection.execute(select(files.c.id, files.c.key_id).where(*which).limit(1)).first()
    if file is None:
        return False
    own = file_parts.c.file_id == file.id
    some = select(file_parts.c.number, func.length(file_parts.c.data)).where(own).limit(4)
    if sizes := dict(connection.execute(some).all()):
        connection.execute(delete(file_parts).where(own, file_parts.c.number.in_(sizes)))
    else:
        connection.execute(delete(files).where(files.c.id == file.id))
    quota.charge(connection, file.key_id, -(sum(sizes.values()) if sizes else quota.ROW_BYTES))
    return True


def _visible(key_id: str) -> ColumnElement[bool]:
    return (
        (files.c.key_id == key_id) & files.c.bytes.is_not(None) & (files.c.expires_at > time.time())
    )


def _in_parts(data: Iterable[bytes]) -> Iterator[bytes]:
    held = bytearray()
    for piece in data:
        held += piece
        while len(held) >= PART_BYTES:
            yield bytes(held[:PART_BYTES])
            del held[:PART_BYTES]
    if held:
        yield bytes(held)


class _Reader(io.RawIOBase):
    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts, self._part = parts, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._part.readinto(buffer):
            return size
        self._part = io.BytesIO(next(self._parts, b""))
        return self._part.readinto(buffer)

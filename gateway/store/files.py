"""Files, in parts, so that neither memory nor one transaction has to hold a whole one."""

import io
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select, update

from gateway.errors import GatewayError, StoreError, quoted
from gateway.store.database import Store
from gateway.store.ids import new_id
from gateway.store.pages import paged
from gateway.store.tables import DAY, file_parts, files
from schemas.common import Page
from schemas.openai.batches import File, FileQuery

PART_BYTES = 2**20
# Between two of many writes. SQLite gives its lock to whoever asks first, and the ledger, while it
# waits, asks only now and then.
PAUSE_SECONDS = 0.02
# Of one key, when it uploads.
MAX_FILES, MAX_BYTES = 10_000, 10**10


def write_hidden(store: Store, key_id: str, name: str, purpose: str, data: Iterable[bytes]) -> File:
    """No one sees it before `publish`, and if that never comes it is deleted."""
    now, id_ = int(time.time()), new_id("file-")
    row = {"id": id_, "filename": name, "purpose": purpose, "created_at": now}
    with store.writing() as connection:
        connection.execute(insert(files).values(**row, key_id=key_id, expires_at=now + DAY))
    size = 0
    with discarded_on_failure(store, id_):
        for number, part in enumerate(_in_parts(data)):
            size += len(part)
            time.sleep(PAUSE_SECONDS if number else 0)
            with store.writing() as connection:
                connection.execute(insert(file_parts).values(file_id=id_, number=number, data=part))
    return File.model_validate(row | {"bytes": size, "expires_at": None})


@contextmanager
def discarded_on_failure(store: Store, id_: str) -> Iterator[None]:
    """At once, since it may be what has filled the disk."""
    try:
        yield
    except Exception:
        with suppress(StoreError), store.writing() as connection:
            unpublished = files.c.id == id_, files.c.bytes.is_(None)
            if connection.execute(delete(files).where(*unpublished)).rowcount:
                connection.execute(delete(file_parts).where(file_parts.c.file_id == id_))
        raise


def publish(connection: Connection, file: File, seconds: int) -> File:
    values = {"bytes": file.bytes, "expires_at": int(time.time()) + seconds}
    connection.execute(update(files).where(files.c.id == file.id).values(values))
    return file.model_copy(update=values)


def check_room(connection: Connection, key_id: str, size: int) -> None:
    held = select(func.count(), func.coalesce(func.sum(files.c.bytes), 0)).where(_visible(key_id))
    number, total = connection.execute(held).one()
    if number >= MAX_FILES or total + size > MAX_BYTES:
        limits = f"{MAX_FILES} files and {MAX_BYTES // 10**9} GB"
        raise GatewayError(f"A key can store {limits}. Delete some files.", code="storage_full")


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
    id_ = connection.scalar(select(files.c.id).where(files.c.expires_at <= time.time()).limit(1))
    if id_ is None:
        return False
    own = file_parts.c.file_id == id_
    some = file_parts.c.number.in_(select(file_parts.c.number).where(own).limit(8))
    if not connection.execute(delete(file_parts).where(own, some)).rowcount:
        connection.execute(delete(files).where(files.c.id == id_))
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

"""How much each key has in the store. Whatever adds or deletes a key's rows says so here."""

from sqlalchemy import Connection, insert, select, update

from gateway.errors import GatewayError
from gateway.store.tables import storage

# About what a row takes beside its data, so that many empty ones fill a quota too.
ROW_BYTES = 256


def charge(connection: Connection, key_id: str, size: int) -> None:
    """A negative size gives room back."""
    change = update(storage).where(storage.c.key_id == key_id).values(bytes=storage.c.bytes + size)
    if not connection.execute(change).rowcount:
        connection.execute(insert(storage).values(key_id=key_id, bytes=size))


def used(connection: Connection, key_id: str) -> int:
    return connection.scalar(select(storage.c.bytes).where(storage.c.key_id == key_id)) or 0


def check(connection: Connection, key_id: str, size: int, most: int) -> None:
    if used(connection, key_id) + size > most:
        raise StorageFullError(most)


class StorageFullError(GatewayError):
    def __init__(self, most: int) -> None:
        super().__init__(
            f"This key may keep {most // 2**20} MB of responses, files and batch results, and has "
            "no room for this. Delete some, send responses with `store: false`, or ask the "
            "server's admin to raise `max_storage_mb`.",
            code="storage_full",
        )

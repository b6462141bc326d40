"""The table of batches, and which runner has each."""

import time
from collections import Counter
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, delete, func, insert, select, update

from gateway.batches import lines
from gateway.errors import GatewayError, quoted
from gateway.store import files, quota
from gateway.store.ids import new_id
from gateway.store.pages import paged
from gateway.store.tables import batch_lines, batches
from schemas.common import Page, PageQuery
from schemas.openai.batches import Batch, BatchStatus, NewBatch

LEASE_SECONDS = 6
MAX_OPEN_BATCHES = 1000
# What a batch's own row, which is kept for good, counts for in its key's storage.
_RECORD_BYTES = 1024
# That one runner works on at once.
_MOST_RUNS, _MOST_RUNS_PER_KEY, _MOST_WOUND_UP = 16, 2, 4
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_ENDED = ("completed", "failed", "expired", "cancelled")


class LeaseLostError(Exception):
    """Another runner has the batch now, or this one has given it up."""


class Lease(NamedTuple):
    batch_id: str
    key_id: str
    # New for each lease, so that what is left of an earlier run can change nothing.
    runner: str


def new_batch(new: NewBatch) -> Batch:
    now, window = int(time.time()), new.completion_window
    expires_at = now + int(window[:-1]) * _UNITS[window[-1]]
    return Batch(id=new_id("batch_"), created_at=now, expires_at=expires_at, **new.model_dump())


def create(connection: Connection, key_id: str, batch: Batch, most_bytes: int) -> Batch:
    file = files.find(connection, key_id, batch.input_file_id)
    # Its lines are about as large as the file.
    quota.check(connection, key_id, _RECORD_BYTES + file.bytes, most_bytes)
    quota.charge(connection, key_id, _RECORD_BYTES)
    waiting = select(func.count()).where(batches.c.key_id == key_id, batches.c.is_open)
    if connection.scalars(waiting).one() >= MAX_OPEN_BATCHES:
        raise GatewayError(
            f"A key can have {MAX_OPEN_BATCHES} unfinished batches. Wait, or cancel some."
        )
    row = {"id": batch.id, "key_id": key_id, "is_open": True, "lease_until": 0}
    connection.execute(
        insert(batches).values(**row, stops_at=batch.expires_at, details=batch.model_dump())
    )
    return batch


def find(connection: Connection, key_id: str, id_: str) -> Batch:
    query = select(batches).where(batches.c.key_id == key_id, batches.c.id == id_)
    if (row := connection.execute(query).first()) is None:
        message = f"There is no batch {quoted(id_)} for this key."
        raise GatewayError(message, kind="not_found", code="batch_not_found")
    return _shown(connection, row)


def listed(connection: Connection, key_id: str, page: PageQuery) -> Page[Batch]:
    rows = connection.execute(paged(select(batches).where(batches.c.key_id == key_id), page)).all()
    return Page[Batch].of([_shown(connection, row) for row in rows], page.limit)


def cancel(connection: Connection, key_id: str, id_: str) -> Batch:
    batch = find(connection, key_id, id_)
    if batch.status in ("cancelling", "cancelled"):
        return batch
    if batch.status in _ENDED:
        raise GatewayError(
            f"The batch is {batch.status}, and cannot be cancelled.", code="batch_ended"
        )
    connection.execute(update(batches).where(batches.c.id == id_).values(stops_at=0))
    return move(connection, batch, "cancelling")


def move(connection: Connection, batch: Batch, status: BatchStatus, **fields: Any) -> Batch:
    batch = batch.model_copy(update={"status": status, f"{status}_at": int(time.time())} | fields)
    values = {"details": batch.model_dump(), "is_open": status not in _ENDED}
    connection.execute(update(batches).where(batches.c.id == batch.id).values(values))
    return batch


def unclaimed(connection: Connection, held: list[Lease]) -> list[Lease]:
    """The oldest that a runner has room for. A key with many holds up no other."""
    free = select(batches.c.id, batches.c.key_id, batches.c.stops_at <= time.time()).where(
        batches.c.is_open, batches.c.lease_until < time.time()
    )
    runs, leases = Counter(lease.key_id for lease in held), list[Lease]()
    running = {lease.batch_id for lease in held}
    for id_, key_id, has_stopped in connection.execute(free.order_by(batches.c.id)):
        # One that only has to be wound up need not wait for others to run to their end.
        extra = _MOST_WOUND_UP if has_stopped else 0
        has_room = runs.total() < _MOST_RUNS + extra and runs[key_id] < _MOST_RUNS_PER_KEY + extra
        if has_room and id_ not in running:
            runs[key_id] += 1
            leases.append(Lease(id_, key_id, new_id("")))
    return leases


def claim(connection: Connection, held: list[Lease]) -> list[Lease]:
    for lease in (leases := unclaimed(connection, held)):
        values = {"runner": lease.runner, "lease_until": time.time() + LEASE_SECONDS}
        connection.execute(update(batches).where(batches.c.id == lease.batch_id).values(values))
    return leases


def renew(connection: Connection, lease: Lease) -> Batch:
    """Also what every change by a runner starts with. Returns the batch as it now is."""
    renewal = update(batches).where(
        batches.c.id == lease.batch_id, batches.c.runner == lease.runner
    )
    renewal = renewal.values(lease_until=time.time() + LEASE_SECONDS)
    if (details := connection.scalar(renewal.returning(batches.c.details))) is None:
        raise LeaseLostError
    return Batch.model_validate(details)


def give_up(connection: Connection, lease: Lease) -> None:
    own = batches.c.id == lease.batch_id, batches.c.runner == lease.runner
    connection.execute(update(batches).where(*own).values(runner=None, lease_until=0))


def keep_only(connection: Connection, id_: str) -> None:
    """For a store that has one runner, which is about to start."""
    connection.execute(delete(batch_lines).where(batch_lines.c.batch_id != id_))
    connection.execute(delete(batches).where(batches.c.id != id_))
    connection.execute(update(batches).values(lease_until=0))


def _shown(connection: Connection, row: Row[Any]) -> Batch:
    batch = Batch.model_validate(row.details)
    if row.is_open and batch.in_progress_at:
        batch.request_counts = lines.counts(connection, batch.id)
    return batch

"""The table of batches' lines, each of which holds its request and later its result."""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, Select, delete, func, insert, select, tuple_, update

from gateway.errors import GatewayError
from gateway.store import quota
from gateway.store.database import Store
from gateway.store.ids import new_id
from gateway.store.tables import batch_lines as table
from gateway.store.tables import batches
from schemas.openai.batches import RequestCounts

State = Literal["waiting", "ok", "failed"]
PAGE_LINES, PAGE_BYTES = 500, 2**22


class Line(NamedTuple):
    line: int
    custom_id: str
    rank: str
    state: State
    data: bytes

    def answered(self, status: int, request_id: str, body: str) -> "Line":
        reply = json.loads(body)
        response = {"status_code": status, "request_id": request_id, "body": reply}
        return self._with(response, None if status == 200 else reply["error"])

    def refused(self, error: GatewayError) -> "Line":
        about = {"param": error.param, "code": error.code}
        return self._with(
            None, {"message": error.message, "type": "invalid_request_error", **about}
        )

    def _with(self, response: dict[str, Any] | None, error: dict[str, Any] | None) -> "Line":
        result = {"id": new_id("batch_req_"), "custom_id": json.loads(self.custom_id)}
        result |= {"response": response, "error": error and error | {"line": self.line}}
        # In ASCII, so that no reader finds a line's end inside a string.
        return self._replace(state="failed" if error else "ok", data=json.dumps(result).encode())


def add(connection: Connection, batch_id: str, key_id: str, page: list[Line], most: int) -> None:
    """A line whose `custom_id` an earlier one has is added as failed."""
    names = table.c.custom_id.in_([line.custom_id for line in page if line.state == "waiting"])
    earlier = select(table.c.custom_id, table.c.line).where(
        table.c.batch_id == batch_id, names, table.c.rank != ""
    )
    firsts, rows = dict(connection.execute(earlier).all()), []
    for line in page:
        if line.state == "waiting" and firsts.setdefault(line.custom_id, line.line) != line.line:
            message = f"Line {firsts[line.custom_id]} has the same `custom_id`."
            error = GatewayError(message, param="custom_id", code="duplicate_custom_id")
            line = line.refused(error)._replace(rank="")
        rows.append(line._asdict() | {"batch_id": batch_id})
    size = sum(quota.ROW_BYTES + len(row["data"]) for row in rows)
    quota.check(connection, key_id, size, most)
    connection.execute(insert(table), rows)
    quota.charge(connection, key_id, size)


def last_added(connection: Connection, batch_id: str) -> int:
    return (
        connection.scalar(select(func.max(table.c.line)).where(table.c.batch_id == batch_id)) or 0
    )


def finish(connection: Connection, batch_id: str, key_id: str, asked: Line, result: Line) -> bool:
    """False if the line has a result already."""
    waiting = table.c.batch_id == batch_id, table.c.line == result.line, table.c.state == "waiting"
    change = update(table).where(*waiting).values(state=result.state, data=result.data)
    if is_first := bool(connection.execute(change).rowcount):
        quota.charge(connection, key_id, len(result.data) - len(asked.data))
    return is_first


def next_waiting(connection: Connection, batch_id: str, after: Line | None) -> list[Line]:
    query = _of(batch_id).where(table.c.state == "waiting").order_by(table.c.rank, table.c.line)
    if after:
        query = query.where(tuple_(table.c.rank, table.c.line) > (after.rank, after.line))
    return _page(connection, query)


def in_order(store: Store, batch_id: str) -> Iterator[Line]:
    last = 0
    while True:
        with store.reading() as connection:
            page = _page(
                connection, _of(batch_id).where(table.c.line > last).order_by(table.c.line)
            )
        if not page:
            return
        yield from page
        last = page[-1].line


def counts(connection: Connection, batch_id: str) -> RequestCounts:
    query = select(table.c.state, func.count()).where(table.c.batch_id == batch_id)
    found = dict(connection.execute(query.group_by(table.c.state)).all())
    return RequestCounts(
        total=sum(found.values()), completed=found.get("ok", 0), failed=found.get("failed", 0)
    )


def remove_some_finished(connection: Connection) -> bool:
    """False once there are none."""
    has_lines = select(table.c.line).where(table.c.batch_id == batches.c.id).exists()
    ended = select(batches.c.id, batches.c.key_id).where(~batches.c.is_open, has_lines).limit(1)
    if (batch := connection.execute(ended).first()) is None:
        return False
    sizes = _page_of_sizes(connection, _of(batch.id).order_by(table.c.line))
    connection.execute(delete(table).where(table.c.batch_id == batch.id, table.c.line.in_(sizes)))
    quota.charge(connection, batch.key_id, -sum(quota.ROW_BYTES + each for each in sizes.values()))
    return True


def _of(batch_id: str) -> Select[Any]:
    return select(*(table.c[name] for name in Line._fields)).where(table.c.batch_id == batch_id)


def _page(connection: Connection, query: Select[Any]) -> list[Line]:
    count = len(_page_of_sizes(connection, query))
    return [Line._make(row) for row in connection.execute(query.limit(count))]


def _page_of_sizes(connection: Connection, query: Select[Any]) -> dict[int, int]:
    """By line. These are read first, since a line can be as large as any request."""
    sizes, total = dict[int, int](), 0
    lengths = query.with_only_columns(table.c.line, func.length(table.c.data)).limit(PAGE_LINES)
    for line, size in connection.execute(lengths).all():
        if total < PAGE_BYTES:
            sizes[line], total = size, total + size
    return sizes

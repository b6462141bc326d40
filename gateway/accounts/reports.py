"""Sums of the ledger over a span of time."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Select,
    Table,
    func,
    literal,
    select,
    union_all,
)

from gateway.errors import GatewayError
from gateway.store.tables import DAY, SUMMED, daily, requests

COUNTS = ("requests", *SUMMED)


@dataclass(frozen=True)
class Report:
    start: int
    # Not included.
    end: int
    # Seconds in a bucket. With None there is one bucket, which starts at 0.
    width: int | None = None
    # These two name columns: see DIMENSIONS.
    group_by: Sequence[str] = ()
    filters: Mapping[str, Collection[str]] = field(default_factory=dict)
    most_rows: int | None = None


def totals(connection: Connection, report: Report) -> list[dict[str, Any]]:
    """In order: a row for each bucket and group that has requests, with `bucket` and COUNTS."""
    parts = union_all(*_parts(report)).subquery()
    groups = [parts.c[name] for name in ("bucket", *report.group_by)]
    sums = [func.sum(parts.c[name]).cast(BigInteger).label(name) for name in COUNTS]
    query = select(*groups, *sums).group_by(*groups).order_by(*groups)
    most = report.most_rows
    rows = connection.execute(query.limit(most and most + 1)).all()
    if most and len(rows) > most:
        message = f"The report has over {most} results. Lower `limit`, filter, or group by less."
        raise GatewayError(message, param="group_by")
    names = ("bucket", *report.group_by, *COUNTS)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _parts(report: Report) -> list[Select[Any]]:
    """Whole days come from the daily sums, and only what is left over from the ledger itself."""
    first_day, end_day = -(-report.start // DAY), report.end // DAY
    if first_day >= end_day or (report.width or DAY) % DAY:
        return [_from_requests(report, report.start, report.end)]
    days = _select(report, daily, daily.c.day * DAY, daily.c.requests)
    return [
        _from_requests(report, report.start, first_day * DAY),
        days.where(daily.c.day >= first_day, daily.c.day < end_day),
        _from_requests(report, end_day * DAY, report.end),
    ]


def _from_requests(report: Report, start: int, end: int) -> Select[Any]:
    moment = requests.c.ended_at
    return _select(report, requests, moment, literal(1)).where(moment >= start, moment < end)


def _select(
    report: Report, table: Table, moment: ColumnElement[int], count: ColumnElement[int]
) -> Select[Any]:
    bucket = moment // report.width * report.width if report.width else literal(0)
    columns = [table.c[name] for name in (*report.group_by, *SUMMED)]
    conditions = [table.c[name].in_(values) for name, values in report.filters.items()]
    return select(bucket.label("bucket"), count.label("requests"), *columns).where(*conditions)

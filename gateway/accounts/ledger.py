"""Writes requests to the ledger, and keeps its sums."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, select

from gateway.store.database import sqlite_of
from gateway.store.tables import DAY, DIMENSIONS, SUMMED, daily, requests, spending

# Tokens by period and key id.
Spending = Counter[tuple[str, str]]
# Goes before the task of a batch's line.
IN_BATCH = "batch "
# What a second of a recording counts as against a key's limits. A spoken character counts as one.
TOKENS_PER_SECOND = 10


class Entry(NamedTuple):
    """A row of `requests`, in the order of its columns."""

    id: str
    ended_at: int
    task: str
    key_id: str
    model: str
    end_user: str
    route: str
    outcome: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    queue_ms: float
    prompt_ms: float
    generation_ms: float
    total_ms: float
    estimated: bool = False
    audio_seconds: int = 0
    characters: int = 0


def audio_tokens(seconds: int, characters: int) -> int:
    return seconds * TOKENS_PER_SECOND + characters


def periods(moment: float) -> dict[str, str]:
    """The names of the budget periods that a moment falls in."""
    return _periods_of_day(int(moment // DAY))


@lru_cache(maxsize=8)
def _periods_of_day(day: int) -> dict[str, str]:
    date = time.strftime("%Y-%m-%d", time.gmtime(day * DAY))
    return {"total": "total", "month": date[:7], "day": date}


def spending_of(entries: Iterable[Entry]) -> Spending:
    spent = Spending()
    for entry in entries:
        tokens = entry.prompt_tokens + entry.completion_tokens
        tokens += audio_tokens(entry.audio_seconds, entry.characters)
        for period in periods(entry.ended_at).values():
            spent[period, entry.key_id] += tokens
    return spent


def read_spending(connection: Connection) -> Spending:
    current = spending.c.period.in_(periods(time.time()).values())
    rows = connection.execute(select(spending).where(current))
    return Spending({(period, key_id): tokens for period, key_id, tokens in rows})


def unwritten(connection: Connection, entries: Sequence[Entry]) -> list[Entry]:
    """A commit that reported failure may have happened."""
    return [
        entry
        for entry in entries
        if connection.scalar(select(requests.c.id).where(requests.c.id == entry.id)) is None
    ]


def write(connection: Connection, entries: Sequence[Entry]) -> None:
    if not entries:
        return
    sums: dict[tuple[Any, ...], list[int]] = {}
    for entry in entries:
        group = (entry.ended_at // DAY, *(getattr(entry, name) for name in DIMENSIONS))
        total = sums.setdefault(group, [0] * (1 + len(SUMMED)))
        total[0] += 1
        for at, name in enumerate(SUMMED, 1):
            total[at] += getattr(entry, name)
    # In order, so that two gateways lock rows in the same one.
    days = [(*group, *total) for group, total in sorted(sums.items())]
    spent = [(*group, tokens) for group, tokens in sorted(spending_of(entries).items())]
    add_rows(connection, requests, entries)
    add_rows(connection, daily, days)
    add_rows(connection, spending, spent)


def add_rows(connection: Connection, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
    """Outside `requests`, a row whose key is there already is added to it."""
    statement = _statement(connection.dialect.name, table)
    if connection.dialect.name == "sqlite":
        sqlite_of(connection).executemany(statement, rows)
    else:
        connection.exec_driver_sql(statement, list(rows))


@cache
def _statement(dialect: str, table: Table) -> str:
    """Compiled once, since every reply waits for these."""
    module: Any = import_module(f"sqlalchemy.dialects.{dialect}")
    insert = module.insert(table)
    if table is not requests:
        sums = {c.name: c + insert.excluded[c.name] for c in table.c if not c.primary_key}
        insert = insert.on_conflict_do_update(index_elements=table.primary_key, set_=sums)
    style = "qmark" if dialect == "sqlite" else "format"
    return str(insert.compile(dialect=module.dialect(paramstyle=style)))

"""The store's tables as they are now. A change here needs a migration beside it.

Times are whole seconds since 1970, and days and months are UTC's.
"""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Float, Index, MetaData, Table, Text, text

DAY = 86_400
TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens")
# What the daily sums are kept apart by.
DIMENSIONS = ("task", "key_id", "model", "end_user")

metadata = MetaData()

# Rows are never deleted: the ledger refers to them, and one is enough to keep the server closed.
keys = Table(
    "keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("digest", Text, nullable=False, unique=True),
    Column("hint", Text, nullable=False),
    Column("admin", Boolean, nullable=False),
    Column("models", JSON(none_as_null=True)),
    *(Column(name, BigInteger) for name in ("rpm", "tpm", "concurrency", "budget")),
    Column("budget_period", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
    Column("revoked_at", BigInteger),
    Index("keys_in_use", "name", unique=True, sqlite_where=text("revoked_at IS NULL")),
)

requests = Table(
    "requests",
    metadata,
    Column("id", Text, primary_key=True),
    Column("ended_at", BigInteger, nullable=False, index=True),
    *(Column(name, Text, nullable=False) for name in (*DIMENSIONS, "route", "outcome")),
    *(Column(name, BigInteger, nullable=False) for name in TOKEN_COUNTS),
    *(
        Column(name, Float, nullable=False)
        for name in ("queue_ms", "prompt_ms", "generation_ms", "total_ms")
    ),
)

# The next two are sums of `requests`, written in the same transaction, so that neither a report
# nor a budget has to read the whole ledger.
daily = Table(
    "daily",
    metadata,
    Column("day", BigInteger, primary_key=True),
    *(Column(name, Text, primary_key=True) for name in DIMENSIONS),
    *(Column(name, BigInteger, nullable=False) for name in ("requests", *TOKEN_COUNTS)),
    sqlite_with_rowid=False,
)

spending = Table(
    "spending",
    metadata,
    # "total", "2026-12" or "2026-12-25".
    Column("period", Text, primary_key=True),
    Column("key_id", Text, primary_key=True),
    Column("tokens", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

"""Keys, the ledger and its sums."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Float, Text, text

revision = "0001"
down_revision = None

_DIMENSIONS = ("task", "key_id", "model", "end_user")
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens")
_TIMINGS = ("queue_ms", "prompt_ms", "generation_ms", "total_ms")


def upgrade() -> None:
    op.create_table(
        "keys",
        Column("id", Text, primary_key=True),
        Column("name", Text, nullable=False),
        Column("digest", Text, nullable=False, unique=True),
        Column("hint", Text, nullable=False),
        Column("admin", Boolean, nullable=False),
        Column("models", JSON),
        *(Column(name, BigInteger) for name in ("rpm", "tpm", "concurrency", "budget")),
        Column("budget_period", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger),
        Column("revoked_at", BigInteger),
    )
    in_use = text("revoked_at IS NULL")
    op.create_index(
        "keys_in_use", "keys", ["name"], unique=True, sqlite_where=in_use, postgresql_where=in_use
    )
    op.create_table(
        "requests",
        Column("id", Text, primary_key=True),
        Column("ended_at", BigInteger, nullable=False, index=True),
        *(Column(name, Text, nullable=False) for name in (*_DIMENSIONS, "route", "outcome")),
        *(Column(name, BigInteger, nullable=False) for name in _COUNTS),
        *(Column(name, Float, nullable=False) for name in _TIMINGS),
    )
    op.create_table(
        "daily",
        Column("day", BigInteger, primary_key=True),
        *(Column(name, Text, primary_key=True) for name in _DIMENSIONS),
        *(Column(name, BigInteger, nullable=False) for name in ("requests", *_COUNTS)),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "spending",
        Column("period", Text, primary_key=True),
        Column("key_id", Text, primary_key=True),
        Column("tokens", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )

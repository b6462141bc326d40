"""Stored responses, files, batches, shared limits, and the mark of estimated usage."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Float, Index, LargeBinary, Text, false

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("requests", Column("estimated", Boolean, nullable=False, server_default=false()))
    op.create_table(
        "responses",
        Column("id", Text, primary_key=True),
        Column("key_id", Text, nullable=False),
        Column("expires_at", BigInteger, nullable=False, index=True),
        Column("body", LargeBinary, nullable=False),
        Column("input", LargeBinary, nullable=False),
    )
    op.create_table(
        "files",
        Column("id", Text, primary_key=True),
        Column("key_id", Text, nullable=False, index=True),
        Column("filename", Text, nullable=False),
        Column("purpose", Text, nullable=False),
        Column("bytes", BigInteger),
        Column("created_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger, index=True),
    )
    op.create_table(
        "file_parts",
        Column("file_id", Text, primary_key=True),
        Column("number", BigInteger, primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )
    op.create_table(
        "batches",
        Column("id", Text, primary_key=True),
        Column("key_id", Text, nullable=False, index=True),
        Column("is_open", Boolean, nullable=False, index=True),
        Column("stops_at", Float),
        Column("runner", Text),
        Column("lease_until", Float, nullable=False),
        Column("details", JSON, nullable=False),
    )
    op.create_table(
        "batch_lines",
        Column("batch_id", Text, primary_key=True),
        Column("line", BigInteger, primary_key=True),
        Column("custom_id", Text, nullable=False),
        Column("rank", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("data", LargeBinary, nullable=False),
        Index("batch_lines_in_order", "batch_id", "state", "rank", "line"),
        Index("batch_lines_by_name", "batch_id", "custom_id"),
    )
    op.create_table(
        "holds",
        Column("id", Text, primary_key=True),
        Column("key_id", Text, nullable=False, index=True),
        Column("is_live", Boolean, nullable=False),
        Column("reserved", BigInteger, nullable=False),
        Column("until", Float, nullable=False),
    )
    op.create_table(
        "rates",
        Column("key_id", Text, primary_key=True),
        Column("tick", BigInteger, primary_key=True),
        Column("requests", BigInteger, nullable=False),
        Column("tokens", BigInteger, nullable=False),
    )

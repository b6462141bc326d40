"""The store's tables as they are now. A change here needs a migration beside it.

Times are whole seconds since 1970, and days and months are UTC's.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Float,
    Index,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    text,
    true,
)

DAY = 86_400
TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens")
AUDIO_COUNTS = ("audio_seconds", "characters")
SUMMED = (*TOKEN_COUNTS, *AUDIO_COUNTS)
# What the daily sums are kept apart by.
DIMENSIONS = ("task", "key_id", "model", "end_user")

metadata = MetaData()
_IN_USE = text("revoked_at IS NULL")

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
    Index("keys_in_use", "name", unique=True, sqlite_where=_IN_USE, postgresql_where=_IN_USE),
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
    # True where an upstream reported no usage.
    Column("estimated", Boolean, nullable=False, server_default=false()),
    *(Column(name, BigInteger, nullable=False, server_default="0") for name in AUDIO_COUNTS),
)

# The next two are sums of `requests`, written in the same transaction, so that neither a report
# nor a budget has to read the whole ledger.
daily = Table(
    "daily",
    metadata,
    Column("day", BigInteger, primary_key=True),
    *(Column(name, Text, primary_key=True) for name in DIMENSIONS),
    *(Column(name, BigInteger, nullable=False) for name in ("requests", *TOKEN_COUNTS)),
    *(Column(name, BigInteger, nullable=False, server_default="0") for name in AUDIO_COUNTS),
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


# `body` is the response and `input` all the items that led to it, each as the digest of a piece.
responses = Table(
    "responses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key_id", Text, nullable=False),
    Column("expires_at", BigInteger, nullable=False, index=True),
    Column("body", LargeBinary, nullable=False, index=True),
    Column("input", LargeBinary, nullable=False, index=True),
    # False while its pieces are being written.
    Column("is_whole", Boolean, nullable=False, server_default=true()),
)

# `pieces.py` explains the next three. `bytes` is what a piece counts for in its key's storage.
pieces = Table(
    "pieces",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("key_id", Text, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Column("is_branch", Boolean, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

links = Table(
    "links",
    metadata,
    Column("child", LargeBinary, primary_key=True),
    Column("parent", LargeBinary, primary_key=True),
    sqlite_with_rowid=False,
)

# Those that may no longer be needed.
loose_pieces = Table(
    "loose_pieces",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    sqlite_with_rowid=False,
)

# The size of each key's responses, files and batches, changed in the same transactions as they are.
storage = Table(
    "storage",
    metadata,
    Column("key_id", Text, primary_key=True),
    Column("bytes", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

# `bytes` is null while it is being written or deleted, and it is then shown to no one.
files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key_id", Text, nullable=False, index=True),
    Column("filename", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("bytes", BigInteger),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, index=True),
)

file_parts = Table(
    "file_parts",
    metadata,
    Column("file_id", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# `details` is the API's batch object. `runner` works on it until `lease_until`, unless renewed.
# From `stops_at` on it has expired or is cancelled, and only has to be wound up.
batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key_id", Text, nullable=False, index=True),
    Column("is_open", Boolean, nullable=False, index=True),
    Column("stops_at", Float),
    Column("runner", Text),
    Column("lease_until", Float, nullable=False),
    Column("details", JSON, nullable=False),
)

# `data` is the request while `state` is "waiting", and the result once it is "ok" or "failed".
# `custom_id` is in JSON, and `rank` orders the lines so that like prompts meet.
batch_lines = Table(
    "batch_lines",
    metadata,
    Column("batch_id", Text, primary_key=True),
    Column("line", BigInteger, primary_key=True),
    Column("custom_id", Text, nullable=False),
    Column("rank", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("batch_lines_in_order", "batch_id", "state", "rank", "line"),
    Index("batch_lines_by_name", "batch_id", "custom_id"),
)

# What admins have added while serving. `kind` is "model", "copy" or "adapter", and `base` is the
# model that either of the last two belongs to. `id` is new each time that a name is added.
additions = Table(
    "additions",
    metadata,
    Column("name", Text, primary_key=True),
    Column("id", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("base", Text),
    Column("settings", JSON, nullable=False),
)


# The last two are used only where gateways share the store. A hold is a running request of a key
# that has limits; a batch's line is not live. A tick is a tenth of a second.
holds = Table(
    "holds",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key_id", Text, nullable=False, index=True),
    Column("is_live", Boolean, nullable=False),
    Column("reserved", BigInteger, nullable=False),
    Column("until", Float, nullable=False),
)

rates = Table(
    "rates",
    metadata,
    Column("key_id", Text, primary_key=True),
    Column("tick", BigInteger, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("tokens", BigInteger, nullable=False),
)

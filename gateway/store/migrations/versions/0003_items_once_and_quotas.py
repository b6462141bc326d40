"""Each item of stored responses is kept once, and each key's storage is counted."""

import json

from alembic import op
from pydantic_core import to_json
from sqlalchemy import BigInteger, Boolean, Column, Connection, LargeBinary, Text, text, true

from gateway.store import pieces

revision = "0003"
down_revision = "0002"

# With 256 bytes for each row, and 1,024 for each batch.
_COUNT = """
INSERT INTO storage (key_id, bytes) SELECT key_id, sum(bytes) FROM (
    SELECT key_id, bytes FROM pieces
    UNION ALL SELECT key_id, 256 FROM responses
    UNION ALL SELECT key_id, 256 FROM files
    UNION ALL SELECT key_id, length(data) FROM files JOIN file_parts ON file_id = id
    UNION ALL SELECT key_id, 1024 FROM batches
    UNION ALL SELECT key_id, 256 + length(data) FROM batches JOIN batch_lines ON batch_id = id
) AS sizes GROUP BY key_id
"""


def upgrade() -> None:
    op.create_table(
        "pieces",
        Column("digest", LargeBinary, primary_key=True),
        Column("key_id", Text, nullable=False),
        Column("bytes", BigInteger, nullable=False),
        Column("is_branch", Boolean, nullable=False),
        Column("data", LargeBinary, nullable=False),
    )
    op.create_table(
        "links",
        Column("child", LargeBinary, primary_key=True),
        Column("parent", LargeBinary, primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "loose_pieces", Column("digest", LargeBinary, primary_key=True), sqlite_with_rowid=False
    )
    op.create_table(
        "storage",
        Column("key_id", Text, primary_key=True),
        Column("bytes", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    connection = op.get_bind()
    old = connection.execute(text("SELECT id, key_id, expires_at FROM responses")).all()
    rows = [row._asdict() | _cut_up(connection, row.id, row.key_id) for row in old]
    # After an update, PostgreSQL would keep the old values' room, and try to index them too.
    op.drop_table("responses")
    responses = op.create_table(
        "responses",
        Column("id", Text, primary_key=True),
        Column("key_id", Text, nullable=False),
        Column("expires_at", BigInteger, nullable=False, index=True),
        Column("body", LargeBinary, nullable=False, index=True),
        Column("input", LargeBinary, nullable=False, index=True),
        Column("is_whole", Boolean, nullable=False, server_default=true()),
    )
    op.bulk_insert(responses, rows)
    op.execute(_COUNT)


def _cut_up(connection: Connection, id_: str, key_id: str) -> dict[str, bytes]:
    """Until now `body` held the response as JSON, and `input` an array of all its history."""
    old = connection.execute(text("SELECT body, input FROM responses WHERE id = :id"), {"id": id_})
    response, items = map(json.loads, old.one())
    output, trees = response.pop("output"), pieces.Trees(key_id)
    roots = {
        "body": trees.add(map(to_json, [response, *output])),
        "input": trees.add(map(to_json, items)),
    }
    for page in trees.pages():
        pieces.write(connection, key_id, page)
    return roots

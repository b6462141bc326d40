"""What a store holds, counted without the gateway's help."""

from tests.support.accounts import connect, database_of
from tests.support.postgres import query

_SIZES = """
SELECT key_id, sum(bytes) FROM (
    SELECT key_id, 256 + length(data) * CASE WHEN is_branch THEN 4 ELSE 1 END AS bytes FROM pieces
    UNION ALL SELECT key_id, 256 FROM responses
    UNION ALL SELECT key_id, 256 FROM files
    UNION ALL SELECT key_id, length(data) FROM files JOIN file_parts ON file_id = id
    UNION ALL SELECT key_id, 1024 FROM batches
    UNION ALL SELECT key_id, 256 + length(data) FROM batches JOIN batch_lines ON batch_id = id
    UNION ALL SELECT key_id, 0 FROM storage
) AS sizes GROUP BY key_id
"""


def rows(home, statement):
    if url := database_of(home):
        return query(url, statement)
    with connect(home) as store:
        return list(map(tuple, store.execute(statement)))


def stored_bytes(home, key_id):
    """Checks the gateway's own count as well."""
    both = f"SELECT * FROM ({_SIZES}) AS found LEFT JOIN storage USING (key_id)"
    sizes = {id_: (found, counted) for id_, found, counted in rows(home, both)}
    found, counted = sizes.get(key_id, (0, 0))
    assert found == counted
    return counted


def disk_bytes(home):
    """Without the log of changes, whose size is bounded."""
    if url := database_of(home):
        # What autovacuum does in its own time.
        query(url, "VACUUM")
        tables = "SELECT sum(pg_table_size(relid)) FROM pg_stat_user_tables"
        return query(url, tables)[0][0]
    with connect(home) as store:
        return store.execute("PRAGMA page_count").fetchone()[0] * 4096

"""The store in a PostgreSQL database, which several gateways can share."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Connection, create_engine, event, func, insert, select
from sqlalchemy.exc import SQLAlchemyError

from backends.errors import ConfigError
from backends.system.logs import one_line
from gateway.errors import StoreError
from gateway.store import tables
from gateway.store.database import FILE_NAME, VERSIONS, Store, check_version, known_version

# Unless the URL says otherwise. A database that has gone silent must not hold requests for long.
_PATIENCE = {"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 15_000}
# Nor must a gateway that has stalled in a transaction hold the others' locks.
_TIMEOUTS = "SET idle_in_transaction_session_timeout = '15s'; SET lock_timeout = '30s'"
# A revocation must outlast a power cut, whatever the database's own default is.
_DURABLE = (
    "SELECT set_config('synchronous_commit', 'on', false) "
    "WHERE current_setting('synchronous_commit') = 'off'"
)
# "hearth" in ASCII.
_WRITERS_LOCK = 0x686561727468
_CREDENTIALS = ("user", "password")
_PASSING = ("holds", "rates")


class PostgresStore(Store):
    is_shared = True

    def __init__(self, home: Path, url: str) -> None:
        # Entries that cannot be written at a shutdown are kept beside this.
        self.path = home / FILE_NAME
        with suppress(OSError):
            home.mkdir(parents=True, exist_ok=True)
        options = _PATIENCE | _parse(url)
        self.name = f"{options.get('dbname', '')} at {options.get('host', 'localhost')}".strip()
        self._engine = create_engine(
            "postgresql+psycopg://",
            connect_args=options,
            # Transactions are begun by hand, as in SQLite, so that a reader holds none open.
            isolation_level="AUTOCOMMIT",
            pool_pre_ping=True,
            max_overflow=40,
        )
        event.listen(self._engine, "connect", lambda driver, _: driver.execute(_TIMEOUTS))
        event.listen(self._engine, "connect", lambda driver, _: driver.execute(_DURABLE))
        event.listen(self._engine, "before_cursor_execute", _without_nuls, retval=True)
        with self.writing() as connection:
            version = check_version(self.name, connection)
        if version != VERSIONS[-1]:
            self._migrate()

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except SQLAlchemyError as error:
            reason = getattr(error, "orig", None) or error
            is_down = isinstance(reason, psycopg.OperationalError) and not reason.sqlstate
            failure = StoreError(self.name, one_line(reason))
            # Clients need not know the database's address, nor the row that it refused.
            failure.cause = "the database cannot be reached" if is_down else "the database refused"
            raise failure from error

    def prepare_for_ledger(self, connection: Connection) -> None:
        """Every commit waits for the disk, so a reply that was sent is never missing."""

    def revision(self, connection: Connection) -> object:
        """A row's `xmin` is the transaction that last wrote it."""
        try:
            return connection.exec_driver_sql(
                "SELECT count(*), sum(xmin::text::bigint) FROM keys"
            ).one()
        finally:
            # Only after this does a connection that has broken connect again.
            connection.rollback()

    def check_version(self, connection: Connection) -> None:
        known_version(self.name, connection)

    def check_in_place(self) -> None:
        """A database that has gone says so itself."""

    def make_shrinkable(self) -> None:
        """PostgreSQL's autovacuum frees the room of deleted rows."""

    def shrink(self, connection: Connection) -> None:
        """As above."""

    def copy_to(self, target: Path) -> None:
        raise ConfigError("the store is in PostgreSQL; back it up with pg_dump")

    def take_over(self, source: Store) -> dict[str, int]:
        """Copies all of it, as it is at one moment, or nothing. Returns the rows of each table."""
        copied = {}
        with source.reading() as reading, self.writing() as writing:
            reading.exec_driver_sql("BEGIN")
            for table in tables.metadata.sorted_tables:
                if table.name in _PASSING:
                    continue
                count = select(func.count()).select_from(table)
                if writing.scalar(count):
                    raise ConfigError(f"the database {self.name} has {table.name} already")
                with source.explained():
                    # Files and batches have rows of megabytes.
                    size = 20 if "data" in table.c else 2000
                    pages = reading.execute(select(table)).mappings().partitions(size)
                for page in pages:
                    writing.execute(insert(table), list(map(dict, page)))
                copied[table.name] = writing.scalars(count).one()
        return copied

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        """PostgreSQL queues those who wait for a lock."""
        yield

    def _begin(self, connection: Connection, alone: bool) -> None:
        connection.exec_driver_sql("BEGIN")
        if alone:
            connection.execute(select(func.pg_advisory_xact_lock(_WRITERS_LOCK)))


def _parse(url: str) -> dict[str, Any]:
    """No error may show any of it: a password's / or @ puts the rest of it in another part."""
    with suppress(psycopg.Error):
        parts = conninfo_to_dict(url)
        if not any("@" in str(value) for name, value in parts.items() if name not in _CREDENTIALS):
            return parts
    raise ConfigError("`database` is not a valid URL; in a password, write / as %2F and @ as %40")


def _without_nuls(_: Any, __: Any, statement: str, parameters: Any, *___: Any) -> tuple[str, Any]:
    """PostgreSQL's text cannot hold one, and a row that it refused would block the ledger."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: clean(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(clean, value))
        return value.replace("\0", "\ufffd") if isinstance(value, str) else value

    return statement, clean(parameters)

"""The store, by default an SQLite file: opening it, migrating it, and saying what is wrong."""

import logging
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from sqlalchemy import Connection, Engine, NullPool, QueuePool, create_engine, inspect
from sqlalchemy.exc import DatabaseError

from backends.errors import ConfigError
from gateway.errors import StoreError
from gateway.settings import ServerSettings
from gateway.store import key_mark

log = logging.getLogger(__name__)

FILE_NAME = "hearthgate.db"
# How long a write waits for another program's lock.
PATIENCE_SECONDS = 2.0

_MIGRATIONS = Path(__file__).with_name("migrations")
VERSIONS = sorted(path.name[:4] for path in _MIGRATIONS.glob("versions/[0-9]*.py"))
# SQLite's own defaults for the first two depend on how it was built, and on the system.
_PRAGMAS = (
    f"PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = {8 * 2**20}"
)
_CAUSES = {
    sqlite3.SQLITE_BUSY: "another program has locked it",
    sqlite3.SQLITE_FULL: "the disk is full",
    sqlite3.SQLITE_IOERR: "the disk is full or failing",
    sqlite3.SQLITE_READONLY: "it is read-only",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened; check its permissions and its folder's",
    sqlite3.SQLITE_NOTADB: "it is not an SQLite file; restore it from a backup",
    sqlite3.SQLITE_CORRUPT: "it is damaged; restore it from a backup",
}


class Store:
    # True if gateways on other machines use it too, and limits have to be kept in it.
    is_shared = False

    def __init__(self, home: Path) -> None:
        """Creates the store, or brings it up to date."""
        self.path = home / FILE_NAME
        self.name = str(self.path)
        version = check_store(self.path)
        try:
            home.mkdir(parents=True, exist_ok=True)
            if not self.path.exists():
                self.path.touch(0o600)
        except OSError as error:
            raise StoreError(self.path, f"{error.strerror}; set HEARTHGATE_HOME") from error
        self._inode = self.path.stat().st_ino
        self._engine = _engine(self.path, "rw")
        self._line, self._turn = threading.Lock(), threading.Lock()
        with self.reading() as connection:
            if version is None:
                connection.exec_driver_sql("PRAGMA auto_vacuum = FULL")
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        if version != VERSIONS[-1]:
            self._migrate()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self.explained(), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self.reading() as connection, self.transaction(connection):
            yield connection

    @contextmanager
    def transaction(self, connection: Connection, *, alone: bool = True) -> Iterator[None]:
        """`alone` keeps out others that are too, so that nothing read inside can go stale."""
        with self._in_turn(), self.explained():
            try:
                self._begin(connection, alone)
                yield
                connection.commit()
            except BaseException:
                connection.rollback()
                raise

    def explained(self) -> AbstractContextManager[None]:
        return explained(self.path)

    def prepare_for_ledger(self, connection: Connection) -> None:
        """A commit then survives the death of the process, though not of the machine, without
        waiting for the disk. Changes to keys go through other connections, which do wait."""
        connection.exec_driver_sql("PRAGMA synchronous = NORMAL")

    def revision(self, connection: Connection) -> object:
        """It changes whenever another connection may have changed a key."""
        return sqlite_of(connection).execute("PRAGMA data_version").fetchone()

    def check_version(self, connection: Connection) -> None:
        check_version(self.path, connection)

    def check_in_place(self) -> None:
        """SQLite would go on writing to a file that no longer has a name."""
        try:
            if self.path.stat().st_ino == self._inode:
                return
        except OSError:
            pass
        raise StoreError(self.path, "it was moved, replaced or deleted; restart the server")

    def check_keys(self) -> None:
        """Raises if the store has lost its keys."""
        with self.reading() as connection:
            if key_mark.is_set(self.path.parent) and not _has_keys(connection):
                raise key_mark.lost(self.path.parent, self.name)

    def mark_keys(self) -> None:
        with self.reading() as connection:
            if _has_keys(connection):
                key_mark.put(self.path.parent)

    def make_shrinkable(self) -> None:
        """A file from before format 0003 keeps the room of deleted rows until it is rewritten."""
        try:
            with self.reading() as connection:
                if not connection.exec_driver_sql("PRAGMA auto_vacuum").scalar():
                    log.warning("rewriting %s once, so that deleting frees disk space", self.name)
                    for step in ("PRAGMA auto_vacuum = FULL", "VACUUM"):
                        connection.exec_driver_sql(step)
                    connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()
        except StoreError as error:
            log.warning("%s was not rewritten, as %s; it works as it is", self.name, error.cause)

    def shrink(self, connection: Connection) -> None:
        """The file gets shorter only when the log of changes is copied into it."""
        connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").all()

    def copy_to(self, target: Path) -> None:
        if target.exists():
            raise ConfigError(f"{target} exists; name a new file")
        # It gets its name only once it is whole.
        with TemporaryDirectory(dir=target.parent) as folder, self.reading() as connection:
            (copy := Path(folder) / FILE_NAME).touch(0o600)
            connection.exec_driver_sql("VACUUM INTO ?", (str(copy),))
            copy.rename(target)

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        """SQLite's waiters only poll, so a run of other writes could keep the ledger out for good.

        Whoever is next holds `_line`, and so cannot be overtaken by the one who has just written.
        """
        with self._line:
            self._turn.acquire()
        try:
            yield
        finally:
            self._turn.release()

    def _begin(self, connection: Connection, alone: bool) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def _migrate(self) -> None:
        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        # One transaction: a crash leaves the old version whole, and two starts do not race.
        with self.writing() as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")


def sqlite_of(connection: Connection) -> sqlite3.Connection:
    """For what every reply waits for: SQLAlchemy takes longer over a statement than SQLite does."""
    return cast(sqlite3.Connection, connection.connection.driver_connection)


def connect(settings: ServerSettings) -> Store:
    if settings.database is None:
        return Store(settings.home)
    try:
        from gateway.store.postgres import PostgresStore
    except ImportError as error:
        fix = 'make install EXTRAS=postgres, or pip install ".[postgres]"'
        raise ConfigError(f"`database` needs the postgres extra: {fix}") from error
    return PostgresStore(settings.home, settings.database.get_secret_value())


def check_store(path: Path) -> str | None:
    """The version of the store, if there is one. It is opened read-only, so stays untouched."""
    had_keys, version, has_keys = key_mark.is_set(path.parent), None, False
    if path.exists() and path.stat().st_size:
        with explained(path), _engine(path, "ro").connect() as connection:
            version = check_version(path, connection)
            has_keys = bool(version) and _has_keys(connection)
    if had_keys and not has_keys:
        raise key_mark.lost(path.parent, path)
    return version


def _has_keys(connection: Connection) -> bool:
    return connection.exec_driver_sql("SELECT 1 FROM keys LIMIT 1").first() is not None


def check_version(path: Path | str, connection: Connection) -> str | None:
    tables = inspect(connection).get_table_names()
    if not tables:
        return None
    if "alembic_version" not in tables:
        raise StoreError(path, "it is another program's database")
    return known_version(path, connection)


def known_version(path: Path | str, connection: Connection) -> str:
    version = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    if version not in VERSIONS:
        formats = f"its format is {version}, and this release knows up to {VERSIONS[-1]}"
        raise StoreError(path, f"a newer Hearthgate wrote it ({formats}); upgrade Hearthgate")
    return str(version)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (DatabaseError, sqlite3.DatabaseError) as error:
        cause = getattr(error, "orig", error)
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
        raise StoreError(path, _CAUSES.get(code, str(cause))) from error


def _engine(path: Path, mode: str) -> Engine:
    def connect() -> sqlite3.Connection:
        # The driver's own transactions begin too late for a migration, so they are off.
        connection = sqlite3.connect(
            f"{path.absolute().as_uri()}?mode={mode}",
            timeout=PATIENCE_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        connection.executescript(_PRAGMAS)
        return connection

    pool = NullPool if mode == "ro" else QueuePool
    return create_engine("sqlite://", creator=connect, poolclass=pool)

"""The SQLite file: opening it, migrating it, and saying why it cannot be used."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import Connection, Engine, NullPool, QueuePool, create_engine, inspect
from sqlalchemy.exc import DatabaseError

from backends.errors import ConfigError

FILE_NAME = "hearthgate.db"
# How long a write waits for another program's lock.
PATIENCE_SECONDS = 2.0

_MIGRATIONS = Path(__file__).with_name("migrations")
_VERSIONS = sorted(path.name[:4] for path in _MIGRATIONS.glob("versions/[0-9]*.py"))
_CAUSES = {
    sqlite3.SQLITE_BUSY: "another program has locked it",
    sqlite3.SQLITE_FULL: "the disk is full",
    sqlite3.SQLITE_IOERR: "the disk is full or failing",
    sqlite3.SQLITE_READONLY: "it is read-only",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened; check its permissions and its folder's",
    sqlite3.SQLITE_NOTADB: "it is not an SQLite file; restore it from a backup",
    sqlite3.SQLITE_CORRUPT: "it is damaged; restore it from a backup",
}


class StoreError(ConfigError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"cannot use the store {path}: {cause}")
        # For clients, who need not know the path.
        self.cause = cause


class Store:
    def __init__(self, home: Path) -> None:
        """Creates the store, or brings it up to date."""
        self.path = home / FILE_NAME
        version = check_store(self.path)
        try:
            home.mkdir(parents=True, exist_ok=True)
            if not self.path.exists():
                self.path.touch(0o600)
        except OSError as error:
            raise StoreError(self.path, f"{error.strerror}; set HEARTHGATE_HOME") from error
        self._inode = self.path.stat().st_ino
        self._engine = _engine(self.path, "rw")
        with self.reading() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        if version != _VERSIONS[-1]:
            self._migrate()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with explained(self.path), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self.reading() as connection, self.transaction(connection):
            yield connection

    @contextmanager
    def transaction(self, connection: Connection) -> Iterator[None]:
        with explained(self.path):
            try:
                # Taking the lock at once means that nothing read inside can go stale.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield
                connection.commit()
            except BaseException:
                connection.rollback()
                raise

    def check_in_place(self) -> None:
        """SQLite would go on writing to a file that no longer has a name."""
        try:
            if self.path.stat().st_ino == self._inode:
                return
        except OSError:
            pass
        raise StoreError(self.path, "it was moved, replaced or deleted; restart the server")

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

    def _migrate(self) -> None:
        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        # One transaction: a crash leaves the old version whole, and two starts do not race.
        with self.writing() as connection:
            config.attributes["connection"] = connection
            command.upgrade(config, "head")


def check_store(path: Path) -> str | None:
    """The version of the store, if there is one. It is opened read-only, so stays untouched."""
    if not path.exists():
        return None
    with explained(path), _engine(path, "ro").connect() as connection:
        return check_version(path, connection)


def check_version(path: Path, connection: Connection) -> str | None:
    tables = inspect(connection).get_table_names()
    if not tables:
        return None
    if "alembic_version" not in tables:
        raise StoreError(path, "it is another program's database")
    version = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    if version not in _VERSIONS:
        formats = f"its format is {version}, and this release knows up to {_VERSIONS[-1]}"
        raise StoreError(path, f"a newer Hearthgate wrote it ({formats}); upgrade Hearthgate")
    return str(version)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except DatabaseError as error:
        code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
        raise StoreError(path, _CAUSES.get(code, str(error.orig))) from error


def _engine(path: Path, mode: str) -> Engine:
    def connect() -> sqlite3.Connection:
        # The driver's own transactions begin too late for a migration, so they are off.
        return sqlite3.connect(
            f"{path.absolute().as_uri()}?mode={mode}",
            timeout=PATIENCE_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )

    pool = NullPool if mode == "ro" else QueuePool
    return create_engine("sqlite://", creator=connect, poolclass=pool)

import asyncio
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from gateway.accounts.ledger import Entry
from gateway.accounts.registry import AccountRegistry
from gateway.errors import StoreError
from gateway.store import tables
from gateway.store.database import Store
from tests.support.accounts import connect, database_of, ledger, new_key
from tests.support.server import run, wait_for

COMMANDS = [["serve", "--port", "0"], ["keys", "create", "a"], ["usage"]]
FULL = 2


def test_the_migrations_build_the_tables_that_the_code_expects(tmp_path):
    with closing(Store(tmp_path / "100% odd? #name")) as store, store.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
    assert Entry._fields == tuple(tables.requests.c.keys())


def test_keys_wait_for_the_disk_whatever_sqlite_was_built_to_do(tmp_path, monkeypatch):
    def hasty(*arguments, usual=sqlite3.connect, **options):
        (connection := usual(*arguments, **options)).execute("PRAGMA synchronous = OFF")
        return connection

    monkeypatch.setattr(sqlite3, "connect", hasty)
    with closing(Store(tmp_path)) as store:
        accounts = AccountRegistry(store, None)
        level = accounts.change(lambda c: c.exec_driver_sql("PRAGMA synchronous").scalar())
        assert asyncio.run(level) == FULL


def test_a_home_that_had_keys_refuses_a_store_without_any(tmp_path):
    Store(tmp_path / "other").close()
    path, blank = tmp_path / "hearthgate.db", (tmp_path / "other" / "hearthgate.db").read_bytes()
    assert run("keys", "create", "ada", home=tmp_path).returncode == 0
    whole = path.read_bytes()
    no_tables = sqlite3.connect(":memory:").execute("VACUUM").connection.serialize()
    for content in (whole[: len(whole) // 2], whole[:50], b"", no_tables, blank, None):
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(StoreError, match="restore it from a backup"):
            Store(tmp_path)
        assert (path.read_bytes() if path.exists() else None) == content
    for command in COMMANDS:
        [line] = run(*command, home=tmp_path).stderr.splitlines()
        assert f"delete {tmp_path / 'had-keys'} to start again" in line
    path.write_bytes(whole)
    Store(tmp_path).close()
    path.unlink()
    (tmp_path / "had-keys").unlink()
    Store(tmp_path).close()


def test_a_key_that_is_made_through_the_api_marks_the_home_too(team):
    new_key(team)
    assert (team.folder / "had-keys").exists()


def test_first_uses_at_once_do_not_race(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: run("keys", "create", n, home=tmp_path), "abcd"))
    assert [result.returncode for result in results] == [0] * 4, results


@pytest.mark.parametrize("command", COMMANDS)
def test_a_newer_store_is_refused_untouched(tmp_path, command):
    Store(tmp_path).close()
    with connect(tmp_path) as store:
        store.execute("UPDATE alembic_version SET version_num = '9999'")
        store.execute("PRAGMA journal_mode = DELETE")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run(*command, home=tmp_path)
    [line] = result.stderr.splitlines()
    assert (result.returncode, "newer Hearthgate" in line) == (1, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_file_that_is_no_store_is_named_and_left_alone(tmp_path):
    path = tmp_path / "hearthgate.db"
    with closing(sqlite3.connect(path)) as other:
        other.execute("CREATE TABLE recipes (name)")
    for content, cause in ((path.read_bytes(), "another program"), (b"junk" * 99, "not an SQLite")):
        path.write_bytes(content)
        assert cause in run("keys", "list", home=tmp_path).stderr
        assert path.read_bytes() == content
    assert "not an SQLite" in run("doctor", home=tmp_path).stdout


def test_a_server_stops_writing_to_a_store_that_a_newer_release_has_migrated(start, tmp_path):
    with start() as server, connect(tmp_path) as store:
        store.execute("UPDATE alembic_version SET version_num = '9999'")
        wait_for(lambda: "newer Hearthgate" in server.http.get("/health").text)


def test_a_backup_of_a_running_server_is_a_whole_store(team, tmp_path):
    holder, backup = new_key(team), tmp_path / "copy.db"
    if database_of(team.folder):
        assert "pg_dump" in run("backup", backup, home=team.folder).stderr
        return
    holder.ask()
    assert "HEARTHGATE_HOME" in run("backup", backup, home=tmp_path).stderr
    assert run("backup", backup, home=team.folder).returncode == 0
    assert "exists" in run("backup", backup, home=team.folder).stderr
    shutil.move(backup, tmp_path / "hearthgate.db")
    assert len(ledger(tmp_path, key_id=holder.id)) == 1
    assert holder.id in run("keys", "list", home=tmp_path).stdout

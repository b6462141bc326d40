import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic import command as alembic
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import create_engine

from gateway.accounts import keys
from gateway.accounts.ledger import Entry
from gateway.store import tables
from gateway.store.database import Store
from schemas.keys import NewKey
from tests.support.accounts import connect, database_of, entry, ledger, new_key
from tests.support.server import ROOT, run, wait_for

COMMANDS = [["serve", "--port", "0"], ["keys", "create", "a"], ["usage"]]


def test_the_migrations_build_the_tables_that_the_code_expects(tmp_path):
    with closing(Store(tmp_path / "100% odd? #name")) as store, store.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
    assert Entry._fields == tuple(tables.requests.c.keys())


def test_a_store_of_the_first_format_opens_whole(tmp_path):
    config = Config()
    config.set_main_option("script_location", str(ROOT / "gateway" / "store" / "migrations"))
    with create_engine(f"sqlite:///{tmp_path}/hearthgate.db").begin() as connection:
        config.attributes["connection"] = connection
        alembic.upgrade(config, "0001")
        made = keys.create(connection, NewKey(name="ada", budget=7))
        old = entry(5, key_id=made.id, prompt_tokens=3)
        connection.exec_driver_sql(f"INSERT INTO requests VALUES ({', '.join('?' * 16)})", old[:16])
    [listed] = json.loads(run("keys", "list", "--format", "json", home=tmp_path).stdout)
    assert (listed["id"], listed["budget"]) == (made.id, 7)
    assert ledger(tmp_path) == [old._asdict()]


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

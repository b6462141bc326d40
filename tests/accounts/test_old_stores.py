"""Stores that earlier releases really wrote. `old_stores/write.py` says how."""

import json
import lzma
from contextlib import closing

import pytest

from gateway.accounts import ledger
from gateway.accounts.reports import Report, totals
from gateway.store.database import Store
from gateway.store.postgres import PostgresStore
from gateway.store.tables import DAY
from tests.accounts.old_stores.write import HERE, USAGE, answer
from tests.support.accounts import Holder, entry
from tests.support.batches import finished
from tests.support.postgres import query
from tests.support.server import run, wait_for
from tests.support.storage import disk_bytes, rows, stored_bytes


def check_that_it_takes_audio(home, url, old_usage):
    store = PostgresStore(home, url) if url else Store(home)
    with closing(store), store.writing() as connection:
        ledger.write(connection, [entry(DAY, audio_seconds=7), entry(DAY, characters=9)])
        [sums] = totals(connection, Report(0, 10**5 * DAY))
        spent = ledger.read_spending(connection)["total", "k"]
    requests = 2 + sum(row["requests"] for row in old_usage)
    assert (sums["requests"], sums["audio_seconds"], sums["characters"]) == (requests, 7, 9)
    assert spent == 79


@pytest.mark.parametrize(
    "name",
    ["0001-sqlite", "0002-sqlite"]
    + [
        pytest.param(name, marks=pytest.mark.heavy)
        for name in ("0002-postgres", "0004-sqlite", "0004-postgres")
    ],
)
def test_all_of_an_old_store_opens_and_its_room_comes_back(name, start, tmp_path, request):
    data, record = (
        lzma.decompress((HERE / f"{name}{end}").read_bytes()) for end in (".xz", ".json.xz")
    )
    record, settings = json.loads(record), ""
    if "postgres" in name:
        query(url := request.getfixturevalue("postgres").new_database(), data.decode())
        (tmp_path / "config.toml").write_text("[server]\n" + (settings := f'database = "{url}"'))
    else:
        (tmp_path / "hearthgate.db").write_bytes(data)
    assert rows(tmp_path, "SELECT * FROM alembic_version") == [(name[:4],)]
    report = run(*USAGE, home=tmp_path)
    assert report.returncode == 0, report.stderr
    assert json.loads(report.stdout) == record["usage"]
    check_that_it_takes_audio(tmp_path, settings and url, record["usage"])
    with start(settings) as server:
        holders = {secret: Holder(server, secret) for secret in {a[0] for a in record["answers"]}}
        for secret, path, body, expected in record["answers"]:
            added = {"has_server_key": True} if path == "/admin/keys" else None
            found = answer(holders[secret], path, body)
            assert found == (expected | added if added else expected), path
        assert Holder(server, record["revoked"]).ask().status_code == 401
        if not record["unfinished"]:
            return
        secret, batch_id = record["unfinished"]
        client = holders[secret].client
        _, results, errors = finished(client, client.batches.retrieve(batch_id))
        assert [each["custom_id"] for each in results + errors] == ["quick", "slow"]
        wait_for(lambda: not rows(tmp_path, "SELECT 1 FROM batch_lines"))
        # Each of two keys had eleven copies of 650 KB, and a file of 1.2 MB.
        keys = [id_ for (id_,) in rows(tmp_path, "SELECT DISTINCT key_id FROM responses")]
        assert [1.8e6 < stored_bytes(tmp_path, id_) < 2e6 for id_ in keys] == [True] * 2
        before = disk_bytes(tmp_path)
        assert before < 5e6
        for secret, path, body, _ in record["answers"]:
            if path.count("/") == 3 and not body and "batches" not in path:
                assert holders[secret].http.delete(path).is_success
        assert all(stored_bytes(tmp_path, id_) < 10_000 for id_ in keys)
        assert "postgres" in name or disk_bytes(tmp_path) < before - 3.5e6

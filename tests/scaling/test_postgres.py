"""Two gateways on one PostgreSQL database."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from gateway.store import tables
from gateway.store.postgres import PostgresStore
from tests.support import scripted
from tests.support.accounts import ADMIN, Holder, new_key
from tests.support.batches import finished, line, progress, said, submit
from tests.support.postgres import query
from tests.support.scripted import say
from tests.support.server import run, serving, wait_for
from tests.support.wire import error

pytestmark = pytest.mark.heavy
CONFIG = scripted.config(model='aliases = ["chat"]')


def gateway(folder, url, **options):
    return serving(folder, CONFIG, "--api-key", ADMIN, HEARTHGATE_DATABASE=url, **options)


@pytest.fixture(scope="module")
def url(postgres):
    return postgres.new_database()


@pytest.fixture(scope="module")
def pair(url, tmp_path_factory):
    """They start at once, on an empty database."""
    with ExitStack() as stack:
        servers = [
            stack.enter_context(gateway(tmp_path_factory.mktemp("gateway"), url, ready=False))
            for _ in range(2)
        ]
        for server in servers:
            server.wait_until_ready()
        yield servers
        assert not any("Traceback" in server.log for server in servers)


def on_both(pair, **terms):
    first = new_key(pair[0], **terms)
    second = Holder(pair[1], first.secret)
    wait_for(lambda: second.http.get("/v1/models").is_success)
    return first, second


def billed(url, holder):
    return query(
        url,
        f"SELECT id, prompt_tokens + completion_tokens FROM requests WHERE key_id = '{holder.id}'",
    )


def test_migrations_do_not_race_and_build_the_tables(postgres, tmp_path):
    url = postgres.new_database()
    with ThreadPoolExecutor(4) as threads:
        results = list(
            threads.map(
                lambda n: run("keys", "create", n, home=tmp_path, HEARTHGATE_DATABASE=url), "abcd"
            )
        )
    assert [result.returncode for result in results] == [0] * 4, results
    with closing(PostgresStore(tmp_path, url)) as store, store.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
        assert (
            connection.exec_driver_sql("SHOW idle_in_transaction_session_timeout").scalar() == "15s"
        )
    query(url, "UPDATE alembic_version SET version_num = '9999'")
    assert "newer Hearthgate" in run("keys", "list", home=tmp_path, HEARTHGATE_DATABASE=url).stderr


def test_keys_are_written_durably_and_a_blank_database_does_not_replace_them(postgres, tmp_path):
    url = postgres.new_database()
    query(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = off")
    with closing(PostgresStore(tmp_path, url)) as store, store.writing() as connection:
        assert connection.exec_driver_sql("SHOW synchronous_commit").scalar() == "on"
    assert run("keys", "create", "a", home=tmp_path, HEARTHGATE_DATABASE=url).returncode == 0
    for other in (postgres.new_database(), ""):
        refusal = run("serve", "--port", "0", home=tmp_path, HEARTHGATE_DATABASE=other)
        assert "this home has had keys" in refusal.stderr


def test_a_database_that_is_not_there_is_named_without_its_password(url, tmp_path):
    wrong = url.replace("test@", "test:hunter22@") + "x"
    [message] = run("usage", home=tmp_path, HEARTHGATE_DATABASE=wrong).stderr.splitlines()
    assert ("does not exist" in message, "hunter22" in message) == (True, False)
    for password in ("hun/ter22", "hun@ter22"):
        said = run(
            "usage", home=tmp_path, HEARTHGATE_DATABASE=wrong.replace("hunter22", password)
        ).stderr
        assert ("%40" in said, "ter22" in said) == (True, False)


def test_a_revocation_reaches_both_and_frees_the_name(pair):
    first, second = on_both(pair, name="ada")
    assert Holder(pair[0], ADMIN).http.delete("/admin/keys/ada").is_success
    error(first.ask(), 401)
    wait_for(lambda: second.ask().status_code == 401)
    assert new_key(pair[1], name="ada").ask().is_success


def test_rates_and_concurrency_hold_across_both(pair, url):
    holders = on_both(pair, rpm=5)
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda at: holders[at % 2].ask(), range(16)))
    assert sorted(reply.status_code for reply in replies) == [200] * 5 + [429] * 11
    first, second = on_both(pair, tpm=120)
    assert first.ask("x" * 20).is_success
    assert "tokens a minute" in error(second.ask(), 429)["message"]
    first, second = on_both(pair, concurrency=1)
    for holder in (first, second, first):
        assert holder.ask().is_success
        error(holder.ask(logit_bias={"9999": 1}), 400)
        wait_for(lambda: holder.http.post("/tokenize", json={"prompt": "a"}).is_success)  # noqa: B023
        # A request that reaches no ledger gives up its place just after its reply.
        wait_for(lambda: not query(url, f"SELECT 1 FROM holds WHERE key_id = '{first.id}'"))
    with first.stream():
        assert "at once" in error(second.ask(), 429)["message"]
    wait_for(lambda: second.ask().is_success)


def test_a_budget_is_not_overrun_by_both_together(pair, url):
    holders = on_both(pair, budget=1000)
    with ThreadPoolExecutor(8) as threads:
        replies = list(
            threads.map(lambda at: holders[at % 2].ask("x" * 20, 0.005, max_tokens=30), range(20))
        )
    spent = sum(reply.json()["usage"]["total_tokens"] for reply in replies if reply.is_success)
    assert 900 < spent == sum(tokens for _, tokens in billed(url, holders[0])) <= 1000
    wait_for(lambda: all(each.usage()["remaining"]["budget"] == 1000 - spent for each in holders))


def test_responses_files_and_odd_text_are_shared(pair):
    first, second = on_both(pair)
    made = first.client.responses.create(model="chat", input=say("a\0b"), user="a\0b")
    assert second.client.responses.retrieve(made.id).output_text == "a\0b"
    error(second.http.get("/v1/responses/a%00b"), 404)
    file = second.client.files.create(file=b"\0" * 3_000_000, purpose="batch")
    assert first.client.files.content(file.id).content == b"\0" * 3_000_000
    assert first.client.files.delete(file.id).deleted
    assert second.usage()["usage"]["total"]["requests"] == 1


def test_a_batch_runs_once_and_outlives_the_gateway_that_had_it(pair, url, tmp_path):
    first, second = on_both(pair, budget=10**6)
    names = [f"{n:03}" for n in range(160)]
    lines = [line(name, delay=0.03, max_tokens=9) for name in names]
    with gateway(tmp_path, url) as doomed:
        batch = submit(Holder(doomed, first.secret).client, lines)
        progress(first.client, batch, 10)
    assert len(billed(url, first)) < 160
    _, results, errors = finished(second.client, batch)
    assert (said(results), errors) == ([(name, name) for name in names], [])
    assert sorted(id_ for id_, _ in billed(url, first)) == sorted(
        r["response"]["request_id"] for r in results
    )


def test_a_database_restart_loses_no_acknowledged_row(pair, postgres, url):
    holders, answered, statuses = on_both(pair, rpm=10**6), set(), set()

    def keep_asking(holder):
        while len(answered) < wanted:
            reply = holder.ask()
            statuses.add(reply.status_code)
            answered.update([reply.headers["x-request-id"]] * reply.is_success)
            time.sleep(0.01)

    wanted = 10**9
    with ThreadPoolExecutor(4) as threads:
        runs = [threads.submit(keep_asking, holder) for holder in holders * 2]
        try:
            wait_for(lambda: len(answered) > 30)
            postgres.crash()
            try:
                wait_for(lambda: all(each.http.get("/health").status_code == 503 for each in pair))
            finally:
                postgres.start()
            wait_for(lambda: all(each.http.get("/health").is_success for each in pair))
        finally:
            wanted = len(answered) + 30
    assert ([each.result() for each in runs], statuses) == ([None] * 4, {200, 503})
    assert answered <= {id_ for id_, _ in billed(url, holders[0])}


def test_a_command_copies_an_sqlite_store(postgres, start, tmp_path):
    with start() as server:
        holder = new_key(server, budget=5000, models=["chat"])
        made = holder.client.responses.create(model="chat", input=say("kept"))
        batch, results, _ = finished(holder.client, submit(holder.client, [line("a")]))
        before = holder.usage()
    report = run("usage", "--format", "json", home=tmp_path).stdout
    variables = {"HEARTHGATE_DATABASE": postgres.new_database()}
    assert "requests: 2" in run("copy-store", home=tmp_path, **variables).stdout
    assert "already" in run("copy-store", home=tmp_path, **variables).stderr
    assert json.loads(
        run("usage", "--format", "json", home=tmp_path, **variables).stdout
    ) == json.loads(report)
    with gateway(tmp_path / "new", *variables.values()) as server:
        holder = Holder(server, holder.secret)
        assert holder.usage() == before
        assert holder.client.responses.retrieve(made.id).output_text == "kept"
        assert finished(holder.client, batch)[1] == results

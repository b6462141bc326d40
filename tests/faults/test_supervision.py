"""No long-lived task ends in silence, and a restarted worker is taken for what it is now."""

import asyncio

import pytest

from backends.base import Tokenize
from backends.process.worker import Worker
from backends.spec import ModelSpec
from backends.system import supervision
from gateway.accounts import ledger
from gateway.accounts.registry import AccountRegistry
from gateway.errors import GatewayError
from gateway.store.database import Store
from tests.support import accounts
from tests.support.server import environment, serving, wait_for
from tests.support.tiny_gguf import write_gguf
from tests.support.wire import COMPLETIONS, complete, refused


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(supervision, "PAUSE_SECONDS", 0)


def failing_once(work):
    failures = [KeyError("a slip")]

    def failing(*arguments):
        if failures:
            raise failures.pop()
        return work(*arguments)

    return failing


def test_a_failure_in_passing_events_on_leaves_no_job_hanging(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment(tmp_path)["PYTHONPATH"])

    async def scenario():
        worker = Worker("a", ModelSpec(source="a/b", backend="scripted"), tmp_path)
        await worker.start()
        events, request = asyncio.Queue(), Tokenize(["a"], False)
        await worker.submit(request, lambda _: 1 / 0)
        await worker.submit(request, events.put_nowait)
        assert "restarted" in (await events.get()).error
        await worker.submit(request, events.put_nowait)
        assert (await events.get()).tokens == [[ord("a")]]
        await worker.close()

    asyncio.run(asyncio.wait_for(scenario(), 60))


@pytest.mark.parametrize("place", ["write", "refresh"])
def test_the_ledger_goes_on_after_an_unforeseen_failure(tmp_path, monkeypatch, caplog, place):
    async def scenario():
        writer = AccountRegistry(Store(tmp_path), None).ledger
        owner = ledger if place == "write" else writer
        monkeypatch.setattr(owner, place, failing_once(getattr(owner, place)))
        running = asyncio.create_task(writer.run())
        first, second = (writer.record(accounts.entry(0)) for _ in range(2))
        [outcome] = await asyncio.gather(first, return_exceptions=True)
        assert isinstance(outcome, GatewayError) == (place == "write")
        await second
        writer.stop()
        await running

    asyncio.run(asyncio.wait_for(scenario(), 60))
    assert len(accounts.ledger(tmp_path)) == 2
    assert "a slip" in caplog.text


def test_a_context_that_shrank_in_a_restart_refuses_what_no_longer_fits(tmp_path):
    file = write_gguf(tmp_path / "tiny.gguf", context=512)
    with serving(tmp_path, f'[models.chat]\nsource = "{file}"') as server:
        fields, [worker] = {"prompt": [5] * 400, "max_tokens": 1}, server.workers
        assert complete(server, **fields).usage.completion_tokens == 1
        write_gguf(tmp_path / "new.gguf", context=256).replace(file)
        worker.kill()
        wait_for(lambda: "being restarted" in server.log)
        # This one is checked against the old context, while it waits for the new worker.
        assert "256 tokens" in refused(server, COMPLETIONS, **fields)["message"]
        assert refused(server, COMPLETIONS, **fields)["code"] == "context_length_exceeded"
        assert server.client.models.retrieve("chat").context == 256

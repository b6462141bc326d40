"""Stored texts, in the store's own terms."""

import asyncio
import random
import threading
import time
from contextlib import closing

import pytest
from sqlalchemy import event

from gateway.store import pieces, responses
from gateway.store.database import Store
from gateway.store.threaded import ThreadedStore
from tests.support.storage import rows, stored_bytes


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(responses, "PAUSE_SECONDS", 0)
    with closing(Store(tmp_path)) as opened:
        yield opened


def save(store, id_, lines, threaded=ThreadedStore):
    asyncio.run(responses.save(threaded(store), responses.pack(id_, "k", [b"{}"], lines), 600))


def text_of(store, id_):
    with store.reading() as connection:
        roots = responses.find(connection, "k", id_)
    return roots and list(pieces.read(store, roots.input))


def remove(store, id_):
    with store.writing() as connection:
        assert responses.remove(connection, "k", id_)


def sweep(store, steps=1000):
    for _ in range(steps):
        with store.writing() as connection:
            if not responses.remove_some_expired(connection):
                return


@pytest.mark.heavy
def test_texts_stay_whole_however_saves_and_deletions_cross(store, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_PAGE_PIECES", 7)
    chance, kept, texts = random.Random(0), {}, [[]]

    class Interrupted(ThreadedStore):
        async def read(self, *arguments):
            result = await super().read(*arguments)
            assert text_of(store, id_) is None
            sweep(store, chance.randrange(3))
            return result

    for id_ in map(str, range(30)):
        sizes = chance.choices([0, 5, 1024, 70_000], [2, 20, 2, 1], k=chance.randrange(15))
        lines = chance.choice(texts[-3:])[chance.randrange(6) :]
        texts.append(lines + [b"%d" % chance.randrange(40) * size for size in sizes])
        while kept and chance.random() < 0.45:
            remove(store, doomed := chance.choice(list(kept)))
            del kept[doomed]
        save(store, id_, kept.setdefault(id_, texts[-1]), Interrupted)
        assert {each: text_of(store, each) for each in kept} == kept
    assert stored_bytes(tmp_path, "k")
    for id_ in kept:
        remove(store, id_)
    sweep(store)
    assert stored_bytes(tmp_path, "k") == 0
    assert not rows(tmp_path, "SELECT child FROM links UNION SELECT digest FROM loose_pieces")


def test_a_turn_adds_little_to_a_long_history_and_no_transaction_is_large(store, tmp_path):
    lines, sizes = [b"x" * 10**5, random.randbytes(3 * 10**6).hex().encode()], []
    lines += [b"item %d" % n for n in range(3000)]

    @event.listens_for(store._engine, "before_cursor_execute")
    def measure(connection, cursor, statement, parameters, context, is_many):
        if statement.startswith("BEGIN"):
            sizes.append(0)
        elif statement.startswith("INSERT"):
            values = [value for row in (parameters if is_many else [parameters]) for value in row]
            sizes[-1] += sum(len(v) if isinstance(v, memoryview | bytes) else 300 for v in values)

    save(store, "first", lines)
    assert max(sizes) < 1.5e6 < 6e6 < sum(sizes)
    before = stored_bytes(tmp_path, "k")
    save(store, "later", later := [*lines[:2], *lines[7:], b"new"])
    assert stored_bytes(tmp_path, "k") < before + 15_000
    assert text_of(store, "later") == later


def test_a_writer_is_not_kept_waiting_by_a_run_of_others(store):
    turns, stop = [], threading.Event()

    def keep_writing():
        while not stop.is_set():
            with store.writing():
                turns.append("theirs")
                time.sleep(0.03)

    (other := threading.Thread(target=keep_writing)).start()
    try:
        for _ in range(5):
            time.sleep(0.01)
            with store.writing():
                turns.append("ours")
    finally:
        stop.set()
        other.join()
    assert turns.count("theirs") < 40

"""What gets recorded, and what happens when it cannot be."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import psutil
import pytest

from tests.support.accounts import connect, ledger, new_key
from tests.support.metrics import wait_until_written
from tests.support.scripted import say
from tests.support.server import events, wait_for
from tests.support.wire import CHAT, error, sent, user


def row_of(home, response):
    [row] = ledger(home, id=response.headers["x-request-id"])
    return row


@pytest.mark.parametrize("stream", [False, True])
def test_a_row_is_there_when_the_reply_is_and_holds_no_text(team, stream):
    holder, options = new_key(team), {"stream": stream, "stream_options": {"include_usage": True}}
    for _ in range(2):
        response = holder.ask("<think>hm</think>zebra", 0.002, user="ann", **options)
    reply = events(response.text)[-1] if stream else response.json()
    usage, row = reply["usage"], row_of(team.folder, response)
    assert (
        row.items()
        >= {
            "key_id": holder.id,
            "model": "script",
            "route": "/v1/chat/completions",
            "end_user": "ann",
            "outcome": "ok",
            "prompt_tokens": usage["prompt_tokens"],
            "cached_tokens": usage["prompt_tokens"] - 1,
            "completion_tokens": usage["completion_tokens"],
            "reasoning_tokens": len("<think>hm</think>"),
        }.items()
    )
    # A stall can lengthen any part, so each has only a floor: the 2 ms of each of its steps.
    for part, steps in (("prompt_ms", 1), ("generation_ms", usage["completion_tokens"] - 1)):
        assert 2 * steps <= row[part] == pytest.approx(reply["timings"][part], abs=0.01)
    assert row["total_ms"] > row["generation_ms"] + row["prompt_ms"]
    kept = b"".join(path.read_bytes() for path in team.folder.iterdir() if path.is_file())
    assert b"zebra" not in kept
    assert b"zebra".hex().encode() not in kept


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_request_counts_what_it_used(team, stream):
    row = row_of(team.folder, new_key(team).ask("abc☹", stream=stream))
    assert (row["outcome"], row["completion_tokens"]) == ("failed", 3)


def test_a_cancelled_request_counts_what_it_used_and_a_queued_one_nothing(start, tmp_path):
    with start(model="max_running = 1") as server:
        holder = new_key(server)
        with holder.stream() as running:
            seen = [next(running) for _ in range(4)]
            holder.stream().close()
            wait_for(lambda: ledger(tmp_path))
        queued, ran = wait_for(lambda: len(rows := ledger(tmp_path)) == 2 and rows)
    assert queued["outcome"] == ran["outcome"] == "cancelled"
    assert (queued["prompt_tokens"], queued["completion_tokens"]) == (0, 0)
    assert ran["prompt_tokens"] > 1000
    assert len(seen) - 1 <= ran["completion_tokens"] < 500


def test_a_cancelled_plain_reply_counts_all_its_reasoning(team, admin):
    holder, prompt = new_key(team), say("<think>" + "x" * 900, 0.02)
    with sent(holder, CHAT, {"model": "chat", "messages": user(prompt)}):
        wait_until_written(admin, prompt, 11)
    [row] = wait_for(lambda: ledger(team.folder, key_id=holder.id))
    assert row["reasoning_tokens"] == row["completion_tokens"] > 10


@pytest.mark.heavy
def test_a_client_that_stops_reading_holds_nothing_up(start, tmp_path):
    with start("shutdown_seconds = 0.5") as server:
        holder = new_key(server, concurrency=1)
        large = {"n": 6, "max_tokens": 1000, "logprobs": True, "top_logprobs": 20}
        stalled = holder.client.chat.completions.create(
            model="chat", messages=user("Hi"), stream=True, extra_body={"ignore_eos": True}, **large
        )
        assert wait_for(lambda: ledger(tmp_path))[0]["completion_tokens"] == 6000
        assert holder.ask().is_success
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log
        stalled.close()


@pytest.mark.heavy
def test_after_sigkill_under_load_every_whole_reply_is_recorded_once(start, tmp_path):
    whole = []

    def client(number):
        with suppress(httpx.TransportError):
            while True:
                whole.append(holder.ask(stream=bool(number % 2)).headers["x-request-id"])

    for _ in range(3):
        with start() as server, ThreadPoolExecutor(16) as threads:
            holder, target = new_key(server), len(whole) + 150
            clients = threads.map(client, range(16))
            wait_for(lambda: len(whole) > target)  # noqa: B023
            server.process.kill()
            list(clients)
    rows = ledger(tmp_path)
    assert set(whole) <= {row["id"] for row in rows}
    tokens = sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)
    with connect(tmp_path) as store:
        assert store.execute("SELECT sum(requests) FROM daily").fetchone()[0] == len(rows)
        spent = store.execute("SELECT sum(tokens) FROM spending WHERE period = 'total'")
        assert spent.fetchone()[0] == tokens


def test_a_locked_store_withholds_replies_refuses_work_and_loses_nothing(start, tmp_path):
    with start() as server, connect(tmp_path) as other_program:
        holder = new_key(server)
        stream = holder.stream("x" * 10)
        other_program.execute("BEGIN IMMEDIATE")
        chunks = []
        with pytest.raises(openai.APIError, match="locked"):
            chunks.extend(stream)
        assert not any(chunk.choices[0].finish_reason for chunk in chunks)
        refusal = holder.ask()
        assert error(refusal, 503)["code"] == "store_unavailable"
        assert str(tmp_path) not in refusal.text
        error(server.http.get("/health"), 503)
        other_program.execute("ROLLBACK")
        wait_for(lambda: server.http.get("/health").is_success)
        assert holder.ask().is_success
        rows = [(row["outcome"], row["completion_tokens"]) for row in ledger(tmp_path)]
        assert rows == [("failed", 11), ("ok", 3)]


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file size")
def test_a_full_disk_gives_503_until_there_is_room(start, tmp_path):
    with start() as server:
        holder, gateway = new_key(server), psutil.Process(server.process.pid)
        limits = gateway.rlimit(psutil.RLIMIT_FSIZE)
        size = (tmp_path / "hearthgate.db-wal").stat().st_size
        gateway.rlimit(psutil.RLIMIT_FSIZE, (size, limits[1]))
        for _ in range(3):
            assert "disk is full" in error(holder.ask(), 503)["message"]
        gateway.rlimit(psutil.RLIMIT_FSIZE, limits)
        wait_for(lambda: server.http.get("/health").is_success)
        assert [row["outcome"] for row in ledger(tmp_path)] == ["failed"]


@pytest.mark.heavy
def test_what_a_locked_store_would_not_take_is_recorded_at_the_next_start(start, tmp_path):
    with start() as server, connect(tmp_path) as other_program:
        stream = new_key(server).stream("x" * 10)
        other_program.execute("BEGIN IMMEDIATE")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert not ledger(tmp_path)
    with start():
        assert row_of(tmp_path, stream.response)["completion_tokens"] == 11
        assert not list(tmp_path.glob("unrecorded*"))

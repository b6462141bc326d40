"""Hang-ups, a full queue, a dead worker and shutdown."""

import os
import re
import signal
import time

import httpx
import openai
import psutil
import pytest

from tests.support import scripted
from tests.support.metrics import scrape, wait_until_written
from tests.support.scripted import say
from tests.support.server import has_gone, serving, wait_for
from tests.support.wire import CHAT, chat, error, joined, refused, sent, user

ENDLESS = say("x" * 1000, delay=0.2)


@pytest.fixture
def narrow(tmp_path):
    """One request runs at a time, and one may wait."""
    config = scripted.config(model='aliases = ["chat"]\nmax_running = 1\nmax_queue = 1')
    with serving(tmp_path, config) as server:
        yield server


def start_stream(server, prompt=ENDLESS, wait=True):
    stream = server.client.chat.completions.create(model="chat", messages=user(prompt), stream=True)
    while wait and not next(stream).choices[0].delta.content:
        pass
    return stream


def start_plain(server, prompt):
    return sent(server, CHAT, {"model": "chat", "messages": user(prompt)})


def test_hanging_up_on_streams_stops_them_and_counts_their_tokens(narrow):
    running, queued = start_stream(narrow), start_stream(narrow, wait=False)
    for stream, counts in ((queued, [0]), (running, range(1, 50))):
        stream.close()
        record = narrow.record(stream.response.headers["x-request-id"])
        assert record["outcome"] == "cancelled"
        assert int(record["completion"]) in counts
    assert chat(narrow, say("free")).choices[0].message.content == "free"


def test_hanging_up_on_plain_requests_stops_them_too(narrow):
    running = start_plain(narrow, ENDLESS)
    wait_until_written(narrow, ENDLESS)
    queued = start_plain(narrow, ENDLESS)
    wait_for(lambda: scrape(narrow)["requests_queued", "script"])
    # It is counted before its prompt is read, and the worker has read that by its next step.
    held = scrape(narrow)["cache_running_tokens", "script"]
    wait_for(lambda: scrape(narrow)["cache_running_tokens", "script"] > held)
    for number, connection in enumerate((queued, running), 1):
        connection.close()
        wait_for(lambda: narrow.log.count("outcome=cancelled") == number)  # noqa: B023
    counts = [int(count) for count in re.findall(r"completion=(\d+)", narrow.log)]
    assert counts[0] == 0 < counts[1] < 50
    assert chat(narrow, say("free")).choices[0].message.content == "free"
    assert "Traceback" not in narrow.log


def test_a_full_queue_gets_503_with_retry_after(narrow):
    with start_stream(narrow), start_stream(narrow, wait=False):
        response = narrow.http.post(CHAT, json={"model": "chat", "messages": user("Hi")})
        assert error(response, 503)["code"] == "queue_full"
        assert int(response.headers["retry-after"]) > 0
        assert narrow.http.get("/health").is_success


def test_refused_requests_give_their_place_back(narrow):
    for _ in range(3):
        refused(narrow, logit_bias={"9999": 1})
    assert chat(narrow, say("free")).choices[0].message.content == "free"


def test_a_dead_worker_fails_its_requests_and_is_restarted(narrow):
    stream = start_stream(narrow)
    narrow.workers[0].kill()
    with pytest.raises(openai.APIError, match="worker process was killed"):
        list(stream)
    assert chat(narrow, say("back")).choices[0].message.content == "back"
    assert "crashed" in refused(narrow, status=500, messages=user(say("☠")))["message"]
    assert chat(narrow, say("again")).choices[0].message.content == "again"
    assert len(narrow.workers) == 1


@pytest.mark.heavy
def test_health_is_503_until_a_restart_succeeds(narrow, tmp_path):
    (tmp_path / "refuse-to-load").touch()
    narrow.workers[0].kill()
    wait_for(lambda: "told not to load" in narrow.log)
    assert "A model" in error(narrow.http.get("/health"), 503)["message"]
    wait_for(lambda: "the next try is in 2 s" in narrow.log)
    assert "keeps crashing" in error(narrow.http.get("/health"), 503)["message"]
    (tmp_path / "refuse-to-load").unlink()
    wait_for(lambda: narrow.http.get("/health").is_success)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_running_requests_finish_and_leaves_no_process(narrow, number):
    stream, [worker] = start_stream(narrow, say("x" * 10, delay=0.1)), narrow.workers
    os.killpg(narrow.process.pid, number)
    worker.send_signal(number)
    chunks = list(stream)
    assert (joined(chunks), chunks[-1].choices[0].finish_reason) == ("x" * 9, "stop")
    assert narrow.process.wait(30) == 0
    assert has_gone(worker)
    assert "Traceback" not in narrow.log


def test_a_second_signal_ends_streams_with_an_error(narrow):
    stream = start_stream(narrow)
    narrow.process.send_signal(signal.SIGINT)
    wait_for(lambda: "waiting for 1" in narrow.log)
    time.sleep(0.5)
    narrow.process.send_signal(signal.SIGINT)
    with pytest.raises(openai.APIError, match="shut down"):
        list(stream)
    assert narrow.process.wait(30) == 0
    assert "Traceback" not in narrow.log


def test_a_worker_dies_with_its_gateway_even_in_a_long_step(narrow):
    [worker] = narrow.workers
    with start_stream(narrow, say("x", delay=600), wait=False):
        narrow.process.kill()
        wait_for(lambda: has_gone(worker), 30)


def test_while_loading_health_is_503_and_ctrl_c_is_clean(tmp_path):
    (tmp_path / "hold-loading").touch()
    with serving(tmp_path, scripted.config(), ready=False) as server:
        [worker] = wait_for(lambda: server.workers)
        [listener] = wait_for(lambda: psutil.Process(server.process.pid).net_connections("tcp"))
        response = httpx.get(f"http://127.0.0.1:{listener.laddr.port}/health")
        assert "loading" in error(response, 503)["message"]
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(30) == 0
        assert has_gone(worker)
        assert "Traceback" not in server.log

"""Clients that are many, slow or deaf: memory stays bounded, and the others are served."""

import json
import resource
import socket
import time
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from tests.support import scripted
from tests.support.scripted import say
from tests.support.server import HEARTHGATE, serving, wait_for
from tests.support.wire import CHAT, COMPLETIONS, chat, error

pytestmark = pytest.mark.heavy

PATIENCE = 3


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    """It starts with the usual 1,024 files, which it has to raise."""
    config = scripted.config(f"client_timeout_seconds = {PATIENCE}", 'aliases = ["chat"]')
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    # A fork would not inherit this process's limit.
    with serving(tmp_path_factory.mktemp("impatient"), config, command=HEARTHGATE) as server:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 10_000), hard))
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def connect(impatient):
    with ExitStack() as stack:

        def connected(data=b""):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.settimeout(60)
            connection.connect(("127.0.0.1", httpx.URL(impatient.origin).port))
            with suppress(ConnectionError):
                connection.sendall(data)
            return connection

        yield connected


def head(length, path=CHAT):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def megabytes(server):
    return psutil.Process(server.process.pid).memory_info().rss / 1e6


def assert_serves(server, within):
    with within(1, "another client's request"):
        assert chat(server, say("hi")).choices[0].message.content == "hi"


def test_more_than_a_thousand_stalled_connections_are_borne_and_then_closed(
    impatient, connect, within
):
    before = megabytes(impatient)
    starts = [b"", b"POST /v1/chat", head(100) + b"{"]
    connections = [connect(starts[at % 3]) for at in range(1200)]
    assert_serves(impatient, within)
    assert megabytes(impatient) - before < 50
    answers = [connection.recv(12) for connection in connections]
    assert answers == [b"", b"HTTP/1.1 408", b"HTTP/1.1 408"] * 400


def test_a_trickle_does_not_keep_a_request_alive_but_a_slow_line_does(impatient, connect):
    body = json.dumps({"model": "chat", "prompt": say("a")}).encode().ljust(50_000)
    trickles = [connect(b"GET /"), connect(head(10**6))]
    slow = connect(head(len(body), COMPLETIONS))
    for start in range(0, len(body), 5000):
        time.sleep(0.5)
        slow.sendall(body[start : start + 5000])
        for each in trickles:
            with suppress(ConnectionError):
                each.sendall(b"x")
    assert [each.recv(12)[-3:] for each in (*trickles, slow)] == [b"408", b"408", b"200"]


def test_large_bodies_that_never_end_take_only_so_much_memory(impatient, connect, within):
    before, nearly = megabytes(impatient), head(16 * 10**6) + b" " * 15 * 10**6
    connections = [connect(nearly) for _ in range(40)]
    assert_serves(impatient, within)
    assert megabytes(impatient) - before < 400
    assert {each.recv(12)[-3:] for each in connections} == {b"408", b"503"}
    wait_for(lambda: impatient.http.post(CHAT, content=b" " * 15 * 10**6).status_code == 400)


def test_a_head_without_end_and_what_is_not_http_are_refused(impatient, connect):
    assert connect(b"GET / HTTP/1.1\r\nCookie: " + b"x" * 100_000).recv(12) == b"HTTP/1.1 431"
    assert b"not valid HTTP" in connect(b"\x16\x03\x01 hello").recv(1000)
    error(impatient.http.get("/nothing", headers={"Cookie": "x" * 30_000}), 404)


def test_clients_that_never_read_are_dropped_and_their_work_stops(impatient, connect, within):
    fields = {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    endless = {"n": 3, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "temperature": 1}
    body = json.dumps(fields | endless).encode()
    for _ in range(2):
        connect(head(len(body)) + body)
    gateway = psutil.Process(impatient.process.pid)
    assert_serves(impatient, within)
    wait_for(lambda: impatient.log.count("outcome=cancelled") == 2, 120)
    wait_for(lambda: len(gateway.net_connections()) <= 2)
    [model] = impatient.http.get("/admin/models").json()["data"]
    assert model["cache"]["running_tokens"] == 0

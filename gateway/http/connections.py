"""Limits on connections, which uvicorn leaves to a proxy: their number, their heads, their pace."""

import asyncio
import resource
import time
from contextlib import suppress
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from gateway.errors import HTTPError
from gateway.http.api import WordError

MAX_CONNECTIONS = 10_000
MAX_HEAD_BYTES = 2**16
# A body earns a second more for each this many bytes.
SLOWEST_BYTES_PER_SECOND = 8192
_FILES_FOR_OTHER_USES = 256


class ConnectionMonitor:
    """Looks over all connections once a second, which costs less than a timer for each."""

    def __init__(self, patience: float, word_error: WordError) -> None:
        self.patience, self.word_error = patience, word_error
        self.most = max(1, min(MAX_CONNECTIONS, _most_open_files() - _FILES_FOR_OTHER_USES))
        # Those that have no request under way, the longest idle first.
        self.idle: dict[Protocol, None] = {}

    def protocol(self) -> type["Protocol"]:
        return type("Protocol", (Protocol,), {"monitor": self})

    async def run(self, connections: set[Any]) -> None:
        while True:
            await asyncio.sleep(1)
            now = time.monotonic()
            for connection in list(connections):
                connection.check(now)


class Protocol(HttpToolsProtocol):
    monitor: ConnectionMonitor

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, transport))
        # When the head or body that is awaited must be here.
        self._due: float | None = time.monotonic() + self.monitor.patience
        self._head_bytes, self._is_in_body = 0, False
        self._unsent, self._sent_at = 0, 0.0
        idle = self.monitor.idle
        idle[self] = None
        if len(self.connections) > self.monitor.most:
            leaver = next(iter(idle))
            del idle[leaver]
            leaver.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self.monitor.idle.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._due = self._due or time.monotonic() + self.monitor.patience
        self._head_bytes += len(data)
        self._feed(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self._is_in_body:
            message = f"The request's address and headers are over {MAX_HEAD_BYTES} bytes."
            self.refuse(HTTPError(message, 431, "request_too_large"))

    def _feed(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                # The parser takes an offer to upgrade for accepted, and would skip the body. Java's
                # client makes one in every request, so the head is read again without it.
                if self.parser.get_method() == b"CONNECT":
                    break
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            except httptools.HttpParserError:
                break
        self.refuse(HTTPError("The request is not valid HTTP/1.1.", 400, "bad_request"))

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % each for each in self.headers if each[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self.monitor.idle.pop(self, None)
        self._due, self._is_in_body = time.monotonic() + self.monitor.patience, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        assert self._due is not None
        # Time cannot be saved up, or a quick start would buy a long stall.
        earned = self._due + len(body) / SLOWEST_BYTES_PER_SECOND
        self._due, self._head_bytes = min(earned, time.monotonic() + self.monitor.patience), 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._due, self._head_bytes, self._is_in_body = None, 0, False
        super().on_message_complete()
        if self.cycle and self.cycle.response_complete:
            # It was refused before its body had come, and that body stopped the idle timer.
            self._due = time.monotonic() + self.timeout_keep_alive

    def on_response_complete(self) -> None:
        if not (self.pipeline or self.transport.is_closing()):
            self.monitor.idle[self] = None
        super().on_response_complete()

    def check(self, now: float) -> None:
        patience, unsent = self.monitor.patience, self.transport.get_write_buffer_size()
        if not unsent or unsent != self._unsent:
            self._unsent, self._sent_at = unsent, now
        if now - self._sent_at > patience:
            self.transport.abort()
        elif self._due and self.flow.read_paused:
            self._due = now + patience
        elif self._due and now > self._due:
            message = "The request came too slowly: see `client_timeout_seconds`."
            self.refuse(HTTPError(message, 408, "request_timeout"))

    def refuse(self, error: HTTPError) -> None:
        self.monitor.idle.pop(self, None)
        is_replying = (
            self.cycle and self.cycle.response_started and not self.cycle.response_complete
        )
        # A client that has asked nothing would take an error for the answer to its next request.
        has_asked = self._head_bytes or self._is_in_body
        if has_asked and not (is_replying or self.transport.is_closing()):
            status, worded = self.monitor.word_error(error, error.status)
            body = worded.model_dump_json().encode()
            head = (
                b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(STATUS_LINE[status] + head % len(body) + body)
        self.transport.close()


def _most_open_files() -> int:
    """The usual soft limit, 1,024, is raised as far as is needed and allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + _FILES_FOR_OTHER_USES
    if soft != resource.RLIM_INFINITY and soft < wanted:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return allowed
        return soft
    return wanted

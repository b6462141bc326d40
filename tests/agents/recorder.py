"""Stands between an agent and the server. As the agent's proxy, it lets nothing else out."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Exchange(NamedTuple):
    path: str
    body: dict
    status: int
    request_id: str


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        if not self.path.startswith("/"):
            return self.do_CONNECT()
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        reply = self.server.http.request(
            self.command, self.path, content=data, headers=dict(self.headers)
        )
        if data:
            outcome = reply.status_code, reply.headers["x-request-id"]
            self.server.exchanges.append(Exchange(self.path, json.loads(data), *outcome))
        self.send_response(reply.status_code)
        self.send_header("content-type", reply.headers["content-type"])
        self.send_header("content-length", len(reply.content))
        self.end_headers()
        return self.wfile.write(reply.content)

    do_GET = do_HEAD = do_POST

    def do_CONNECT(self):
        self.server.refused.append(self.path)
        self.send_error(403)

    def log_message(self, *arguments):
        pass


@contextmanager
def recording(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as recorder:
        recorder.http, recorder.exchanges, recorder.refused = server.http, [], []
        recorder.origin = f"http://127.0.0.1:{recorder.server_port}"
        threading.Thread(target=recorder.serve_forever, daemon=True).start()
        try:
            yield recorder
        finally:
            recorder.shutdown()

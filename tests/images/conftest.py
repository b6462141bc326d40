import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from tests.support import scripted
from tests.support.pictures import RED, plain
from tests.support.server import serving


class _Site(BaseHTTPRequestHandler):
    """/to/ADDRESS redirects. /endless and /silent never finish."""

    def do_GET(self):
        self.server.asked.append((self.path, dict(self.headers)))
        _, page, *rest = self.path.split("/", 2)
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(page, 200))
        self.send_header("Location", unquote(rest[0]) if page == "to" else "/loop")
        if page == "huge":
            self.send_header("Content-Length", str(2**40))
        self.end_headers()
        if page == "silent":
            self.rfile.read(1)
        while page == "endless":
            self.wfile.write(bytes(2**20))
        self.wfile.write(plain(RED))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def _web():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Site) as server:
        server.asked, server.handle_error = [], lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def site(_web):
    """A web server of the tests' own, on loopback. `asked` has each request's path and headers."""
    _web.asked.clear()
    return _web


@pytest.fixture(scope="session")
def eyes(tmp_path_factory):
    """Scripted models. "script" is blind, and the far ones are another server's."""
    seeing = 'source = "a/sees"\nbackend = "scripted"\n'
    shared = f"[models.chat]\n{seeing}context = 1024\n"
    with serving(tmp_path_factory.mktemp("far"), scripted.config(model=shared)) as far:
        config = scripted.config('image_hosts = ["127.0.0.1"]\nmax_body_mb = 1', shared)
        for name, overflow in {"forgets": "truncate", "slides": "shift"}.items():
            config += f'[models.{name}]\n{seeing}context = 256\noverflow = "{overflow}"\n'
        upstream = f'backend = "openai"\nbase_url = "{far.base_url}"\n'
        config += f'[models.far]\n{upstream}source = "chat"\n'
        config += f'[models.far-blind]\n{upstream}source = "script"\n'
        config += f'[models.far-unlisted]\n{upstream}source = "a/sees"\nvision = true\n'
        with serving(tmp_path_factory.mktemp("eyes"), config) as server:
            yield server

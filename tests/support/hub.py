"""A model hub on loopback, serving one folder as one repository.

While the folder has a file named "stall", downloads stop after their first bytes.
"""

import hashlib
import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

REPO = "acme/tiny-GGUF"


@contextmanager
def hub(folder):
    """Yields the hub's address and the list of paths that it has been asked for."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            files = sorted(path for path in folder.rglob("*") if path.is_file())
            commit = hashlib.sha1(b"".join(path.read_bytes() for path in files)).hexdigest()
            status, headers = 200, {"X-Repo-Commit": commit}
            if self.path.startswith(f"/api/models/{REPO}"):
                siblings = [{"rfilename": str(path.relative_to(folder))} for path in files]
                body = json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode()
            elif self.path.startswith(f"/{REPO}/resolve/"):
                body = (folder / self.path.split("/", 5)[5]).read_bytes()
            else:
                status, headers, body = 404, {"X-Error-Code": "RepoNotFound"}, b"{}"
            self.send_response(status)
            headers |= {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest()}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[:100])
                while "/resolve/" in self.path and (folder / "stall").exists():
                    time.sleep(0.05)
                with suppress(ConnectionError):
                    self.wfile.write(body[100:])

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@contextmanager
def hub_in_process(folder, cache):
    """Points this process's own hub client at `hub(folder)`, and yields the paths asked for."""
    import huggingface_hub
    from huggingface_hub import constants

    from backends.artifacts.hub import _listing

    with hub(folder) as (address, requests), pytest.MonkeyPatch.context() as patch:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(address).model_info)
        _listing.cache_clear()
        yield requests
    _listing.cache_clear()

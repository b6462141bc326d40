"""What a server says of its models before, while and after they are loaded."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gateway.models.facts import facts_of
from gateway.models.machine import Machine
from gateway.models.managed import ManagedModel
from gateway.settings import ModelSettings, ServerSettings
from tests.support import popular
from tests.support.server import serving
from tests.support.tiny_gguf import write_gguf

SAME = "task", "architecture", "context", "dimensions", "tool_format", "thinking", "capabilities"


def model(name, source, more=""):
    return f'[models.{name}]\nsource = "{source}"\npreload = false\n{more}\n'


def cards(server):
    return {card["id"]: card for card in server.http.get("/v1/models").json()["data"]}


def test_a_model_that_was_never_loaded_is_described_as_it_will_be(tmp_path):
    (tmp_path / "broken.gguf").write_text("GGUF and then nothing")
    config = model("tiny", write_gguf(tmp_path / "tiny.gguf", context=40_000))
    config += model("broken", "broken.gguf") + model("absent", "acme/absent", "context = 99")
    with serving(tmp_path, config) as server:
        before = cards(server)
        assert (before["tiny"]["context"], server.workers) == (40_000, [])
        assert {"chat", "tools", "insert"} <= set(before["tiny"]["capabilities"])
        assert (before["broken"]["context"], before["absent"]["context"]) == (None, 99)
        assert cards(server) == before
        assert (server.log.count("broken: cannot read"), "fetching" in server.log) == (1, False)
        status = server.http.post("/admin/models/tiny/load").json()
        assert status["plan"]["reasons"][0] == "Context: 40,000 tokens, all that it was trained for"
        assert f"tiny: {status['plan']['reasons'][0]}" in server.log
        assert status["memory_bytes"] >= status["plan"]["host_bytes"] > status["gpu_bytes"] == 0
        loaded = cards(server)["tiny"]
        server.http.post("/admin/models/tiny/unload")
        assert loaded | {"state": "unloaded"} == cards(server)["tiny"]
        assert loaded | {"state": "unloaded", "device": None} == before["tiny"]


@pytest.mark.heavy
def test_a_checkpoint_is_described_without_converting_it(
    tmp_path, server, backend, chat_folder, embedding_folder
):
    config = model("chat", chat_folder, "context = 2048") + model("embed", embedding_folder)
    with serving(tmp_path, config, "--backend", backend) as fresh:
        for name, card in cards(fresh).items():
            real = cards(server)[name] | {"context": card["context"] if name == "chat" else 256}
            assert [*map(card.get, SAME)] == [*map(real.get, SAME)]
            assert card["bytes"] == pytest.approx(real["bytes"], rel=0.1) or backend == "torch"
    assert not list(tmp_path.glob("models/*.gguf"))


@pytest.mark.heavy
def test_under_a_budget_a_model_that_cannot_fit_unloads_no_other(tmp_path):
    small = popular.write_hollow(tmp_path / "a.gguf", popular.llama(8, 512, 8, 256), runs=True)
    config = (
        '[server]\nmemory_budget = "1GB"\n'
        + model("b", small)
        + model("huge", small, "context = 99_999")
    )
    with serving(tmp_path, f'{config}[models.a]\nsource = "{small}"') as server:
        assert "\n        Context: 32,768 tokens, what fits in the 1.0 GB of main" in server.log
        refusal = server.http.post("/admin/models/huge/load").json()["error"]["message"]
        assert "that `memory_budget` allows" in refusal
        assert "It would fit with `context = 32768`" in refusal
        assert cards(server)["a"]["state"] == "ready"
        promised = cards(server)["b"]["context"]
        assert server.http.post("/admin/models/b/load").json()["context"] == promised == 32_768
        assert cards(server)["a"]["state"] == "unloaded"


class Listing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked += 1
        own = {"id": "own", "context_length": 99, "capabilities": ["chat", "thinking", "new"]}
        self.send_response(200 if self.path == "/v1/models" else 404)
        self.end_headers()
        body = {"data": [{"id": "vllm", "max_model_len": 4096}, own]}
        self.wfile.write(json.dumps(body).encode() if self.path == "/v1/models" else b"<html>")

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("source", "path", "more", "context", "capabilities"),
    [
        ("vllm", "v1", {}, 4096, ("completion", "chat", "tools")),
        ("vllm", "v1", {"context": 64}, 64, ("completion", "chat", "tools")),
        ("own", "v1", {}, 99, ("chat", "thinking")),
        ("text-embedding-3-small", "v1", {}, None, ("embedding",)),
        ("gpt-4o-mini-tts", "v1", {}, None, ("speech",)),
        ("mattshumer/reflection-70b", "v1", {}, None, ("completion", "chat", "tools")),
        ("vllm", "elsewhere", {}, None, ("completion", "chat", "tools")),
    ],
)
def test_an_upstream_is_asked_once(source, path, more, context, capabilities):
    async def twice(url):
        settings = ModelSettings(backend="openai", source=source, base_url=url, **more)
        managed = ManagedModel("hosted", settings, Machine(ServerSettings()))
        answers = {*await asyncio.gather(facts_of(managed), facts_of(managed))}
        answers.add(await facts_of(managed))
        await managed.close()
        return answers

    with HTTPServer(("127.0.0.1", 0), Listing) as mock:
        mock.asked = 0
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        [facts] = asyncio.run(twice(f"http://127.0.0.1:{mock.server_port}/{path}"))
        mock.shutdown()
    assert (facts.context, facts.capabilities, mock.asked) == (context, capabilities, 1)

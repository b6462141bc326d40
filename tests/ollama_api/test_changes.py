"""Pulling, copying and deleting models."""

import ollama
import pytest

from gateway.apis.ollama.changes import hub_source
from gateway.errors import GatewayError
from tests.support import scripted
from tests.support.accounts import ADMIN, new_key
from tests.support.hub import REPO, hub
from tests.support.ollama_clients import post, refusal, sdk
from tests.support.server import serving
from tests.support.tiny_gguf import write_gguf


def names(client):
    return [each.model for each in client.list().models]


@pytest.mark.parametrize("host", ["", "hf.co/", "HF.co/", "https://huggingface.co/"])
@pytest.mark.parametrize("source", ["org/repo", "my.org/Qwen3-0.6B-GGUF:UD-Q4_K_XL"])
def test_a_hub_name_is_a_source(host, source):
    assert hub_source(host + source) == source


@pytest.mark.parametrize(
    "name",
    [
        *("llama3.2", "qwen3:4b", "library/llama3", "ollama.com/llama3", "../a", "/a/b"),
        "registry.ollama.ai/library/llama3:8b",
    ],
)
def test_any_other_name_gets_advice(name):
    with pytest.raises(GatewayError, match=r"hf\.co/OWNER/NAME"):
        hub_source(name)


def test_what_changes_no_model(team, admin):
    client = sdk(team, ADMIN)
    assert client.pull("chat:latest").status == "success"
    assert "Ollama's registry" in refusal(post(admin, "pull", model="llama3.2"))
    assert "admin key" in refusal(post(new_key(team), "pull"), 403)
    assert "not found" in refusal(post(admin, "copy", source="nothing", destination="new"), 404)
    assert "taken" in refusal(post(admin, "copy", source="chat", destination="big:latest"), 409)
    for path in ("create", "push", "me"):
        assert "not offered" in refusal(post(admin, path))
    with pytest.raises(ollama.ResponseError, match="server's settings"):
        client.delete("chat")


@pytest.mark.heavy
def test_a_model_is_pulled_copied_and_deleted(tmp_path):
    (repo := tmp_path / "repo").mkdir()
    write_gguf(file := repo / "tiny-Q8_0.gguf")
    size, cache, name = file.stat().st_size, tmp_path / "cache", f"hf.co/{REPO}:Q8_0"

    def on_disk():
        return sum(path.stat().st_size for path in cache.glob("*/blobs/*"))

    with (
        hub(repo) as (address, _),
        serving(
            tmp_path, scripted.config(), HF_ENDPOINT=address, HF_HUB_CACHE=str(cache)
        ) as server,
    ):
        client = sdk(server)
        with pytest.raises(ollama.ResponseError, match="no Q2_K file"):
            list(client.pull(f"{REPO}:Q2_K", stream=True))
        *steps, last = client.pull(name, stream=True)
        bars = [(each.completed, each.total) for each in steps if each.digest]
        assert (bars[-1], last.status, on_disk()) == ((size, size), "success", size)
        for copy in ("spare", "llama3.2:latest"):
            assert client.copy(name, copy).status == "success"
        assert client.delete("spare:latest").status == "success"
        assert names(client) == ["script:latest", name, "llama3.2:latest"]
        client.delete(name)
        assert (names(client), on_disk()) == (["script:latest", "llama3.2:latest"], size)
        assert client.generate("llama3.2", "Hi", raw=True, options={"num_predict": 1}).eval_count
        client.delete("llama3.2")
        assert (names(client), on_disk()) == (["script:latest"], 0)

"""A real model and an adapter trained for it here, through the admin routes."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import scripted
from tests.support.accounts import ADMIN, Holder, ledger, new_key
from tests.support.lora import PROMPT, SECRET
from tests.support.scripted import say
from tests.support.server import serving
from tests.support.wire import complete, error, joined, refused, user


def load(server, name, path, **fields):
    body = {"lora_name": name, "lora_path": str(path)} | fields
    return server.http.post("/v1/load_lora_adapter", json=body)


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def continuation(server, model):
    # Left free, the base model soon comes to a draw that is close enough for rounding to change.
    either = {"guided_choice": [SECRET, " a secret"]}
    reply = complete(server, PROMPT, model=model, max_tokens=4, temperature=0, **either)
    return reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.heavy
def test_an_adapter_is_a_model_beside_its_base_until_it_is_unloaded(server, taught):
    original, _ = continuation(server, "chat")
    assert load(server, "spy", "taught").json()["parent"] == "chat"
    assert "spy" in [model.id for model in server.client.models.list()]
    assert continuation(server, "spy") == (SECRET, 0) != (original, 0)
    assert (
        complete(server, PROMPT, model="spy", max_tokens=4, temperature=0).choices[0].text == SECRET
    )
    assert load(server, "mute", "taught", scale=0).is_success
    assert continuation(server, "mute") == (original, 0)
    names = ["chat", "spy", "mute"] * 2
    with ThreadPoolExecutor(len(names)) as threads:
        replies = list(threads.map(lambda name: continuation(server, name), names))
    assert [(text, cached > 0) for text, cached in replies] == [
        (original, True),
        (SECRET, True),
        (original, True),
    ] * 2
    assert unload(server, "mute").is_success

    assert error(load(server, "spy", "taught"), 400)["code"] == "name_in_use"
    assert load(server, "spy", taught / "taught", scale=0, load_inplace=True).is_success
    text, cached = continuation(server, "spy")
    assert ("walrus" in text, cached) == (False, 0)
    assert unload(server, "spy").is_success
    refused(server, status=404, model="spy")
    error(unload(server, "spy"), 404)


@pytest.mark.heavy
def test_an_adapter_for_another_model_is_a_400(server, taught):
    wrong = shutil.copytree(taught / "taught", taught / "wrong", dirs_exist_ok=True)
    weights = wrong / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b"layers.29", b"layers.30"))
    assert "layers.30.mlp.down_proj" in error(load(server, "w", "wrong"), 400)["message"]
    assert "takes no adapters" in error(load(server, "w", "taught", model="embed"), 400)["message"]
    assert error(load(server, "chat", "taught"), 400)["param"] == "lora_name"
    refused(server, status=404, model="w")


@pytest.fixture(scope="module")
def pretend(tmp_path_factory):
    """A scripted model, which reads nothing of an adapter."""
    folder = tmp_path_factory.mktemp("pretend")
    for place in (folder / "loras" / "good", folder / "loras-other"):
        place.mkdir(parents=True)
        (place / "adapter_config.json").write_text("{}")
        (place / "adapter_model.safetensors").touch()
    config = scripted.config('adapter_dir = "loras"', 'adapters = { fixed = "good" }')
    with serving(folder, config, "--api-key", ADMIN) as server:
        yield server


def test_a_path_cannot_leave_the_adapter_folder(pretend):
    admin, outside, inside = (
        Holder(pretend, ADMIN),
        pretend.folder / "loras-other",
        pretend.folder / "loras",
    )
    (inside / "link").symlink_to(outside)
    (inside / "loop").symlink_to(inside / "loop")
    half = shutil.copytree(inside / "good", inside / "half")
    (half / "adapter_model.safetensors").unlink()
    (half / "adapter_model.safetensors").symlink_to(outside / "adapter_model.safetensors")
    for path in (outside, "../loras-other", "good/../../nothing", "link", "half"):
        assert "outside" in error(load(admin, "a", path), 400)["message"]
    for path in ("missing", "loop", "a\0b", "x" * 999):
        assert error(load(admin, "a", path), 400)["param"] == "lora_path"


def test_an_adapter_outlasts_its_worker_and_has_its_own_permission_and_usage(pretend):
    admin, holder = Holder(pretend, ADMIN), new_key(pretend, models=["fixed", "later"])
    assert load(admin, "later", "good").is_success
    assert holder.ask("☠", model="later").status_code == 500
    assert admin.http.post("/admin/models/script/unload").is_success
    assert all(holder.ask(model=name).is_success for name in ("fixed", "later"))
    assert holder.ask(model="script").status_code == 404
    assert new_key(pretend, models=["script"]).ask(model="fixed").status_code == 404
    assert [row["model"] for row in ledger(pretend.folder, key_id=holder.id)] == [
        "later",
        "fixed",
        "later",
    ]

    messages = user(say("x" * 10, 0.05))
    stream = holder.client.chat.completions.create(model="later", messages=messages, stream=True)
    assert unload(admin, "later").is_success
    assert joined(list(stream)) == "x" * 10

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from backends.system.hardware import usable_cores
from tests.support.scripted import say
from tests.support.server import serving, wait_for
from tests.support.wire import chat, error, joined, refused, user


def config(server="", **models):
    table = '[models.{0}]\nsource = "x/{0}"\nbackend = "scripted"\nlookup = false\n{1}\n'
    return f"[server]\n{server}\n" + "".join(table.format(*each) for each in models.items())


def states(server):
    return {model.id: model.state for model in server.client.models.list()}


def ask(server, model):
    return chat(server, say("ok"), model=model).choices[0].message.content


def slow_stream(server, model, length=10):
    messages = user(say("x" * length, 0.1))
    return server.client.chat.completions.create(model=model, messages=messages, stream=True)


def test_requests_share_one_load_and_an_idle_model_unloads(tmp_path):
    with serving(tmp_path, config(lazy="preload = false\nidle_timeout = 0.5")) as server:
        assert (states(server), server.workers) == ({"lazy": "unloaded"}, [])
        assert server.http.get("/health").is_success
        (tmp_path / "hold-loading").touch()
        with ThreadPoolExecutor(6) as threads:
            replies = threads.map(ask, [server] * 6, ["lazy"] * 6)
            wait_for(lambda: server.http.get("/admin/models/lazy").json()["queued_requests"] == 6)
            with pytest.raises(Exception, match="timed out"):
                server.client.completions.create(model="lazy", prompt="a", timeout=0.2)
            (tmp_path / "hold-loading").unlink()
            assert list(replies) == ["ok"] * 6
        assert server.log.count("lazy: loading") == 1
        began = time.monotonic()
        assert joined(list(slow_stream(server, "lazy", 15))) == "x" * 15
        wait_for(lambda: states(server) == {"lazy": "unloaded"} and not server.workers)
        # Its idling counts from the end of the stream's 16 steps.
        assert time.monotonic() - began >= 1.6 + 0.5
        assert ask(server, "lazy") == "ok"


def test_a_model_that_fails_to_load_leaves_the_others_serving(tmp_path):
    (tmp_path / "refuse-bad").touch()
    with serving(tmp_path, config(bad="", good="")) as server:
        assert states(server) == {"bad": "failed", "good": "ready"}
        assert "told not to load" in refused(server, status=503, model="bad")["message"]
        assert server.http.get("/admin/models/bad").json()["error"] == "told not to load"
        assert (ask(server, "good"), server.http.get("/health").status_code) == ("ok", 200)
        (tmp_path / "refuse-bad").unlink()
        assert server.http.post("/admin/models/bad/load").json()["error"] is None
        assert ask(server, "bad") == "ok"


@pytest.mark.heavy
def test_the_least_recently_used_idle_model_makes_room(tmp_path):
    # The scripted backend claims a kilobyte for each of `cache_tokens`.
    models = dict.fromkeys("abc", "cache_tokens = 4_000_000\npreload = false")
    models["huge"] = "cache_tokens = 11_000_000\npreload = false"
    models["tiny"] = ""
    settings = 'memory_budget = "10GB"\nunload_wait_seconds = 3'
    with serving(tmp_path, config(settings, **models)) as server:

        def after(*names):
            assert [ask(server, name) for name in names] == ["ok"] * len(names)
            return "".join(
                name for name, state in states(server).items() if state == "ready"
            ).removesuffix("tiny")

        assert after("a", "b", "a", "c") == "ac"
        with slow_stream(server, "a", 500) as endless:
            assert after("c", "b") == "ab"
            ending = slow_stream(server, "b")
            assert after("c") == "ac"
            assert joined(list(ending)) == "x" * 10
            with slow_stream(server, "c", 500):
                assert "were busy" in refused(server, status=503, model="b")["message"]
                assert next(endless)
        assert (
            "`memory_budget` is 10,000 MB" in refused(server, status=503, model="huge")["message"]
        )
        assert 8e9 < server.http.get("/admin/models").json()["memory_bytes"] < 10e9
        assert (after("a", "c"), len(server.workers)) == ("ac", 3)


def test_unloading_waits_for_running_requests(tmp_path):
    with serving(tmp_path, config("unload_wait_seconds = 2", only="")) as server:
        with slow_stream(server, "only", 500):
            assert error(server.http.post("/admin/models/only/unload"), 409)["code"] == "model_busy"
        stream = slow_stream(server, "only", 5)
        assert server.http.post("/admin/models/only/unload").json()["memory_bytes"] == 0
        assert (joined(list(stream)), server.workers) == ("x" * 5, [])


def test_busy_models_divide_the_cores(tmp_path):
    with serving(tmp_path, config(a="", b="")) as server:
        cores = usable_cores()
        with slow_stream(server, "a", 500):
            wait_for(lambda: threads_of(tmp_path, "a") == cores)
            with slow_stream(server, "b", 500):
                shares = [-(-cores // 2), max(1, cores // 2)]
                wait_for(lambda: [threads_of(tmp_path, name) for name in "ab"] == shares)
            wait_for(lambda: threads_of(tmp_path, "a") == cores)


def threads_of(home, name):
    path = home / f"threads-{name}"
    return path.exists() and int(path.read_text() or 0)


def test_the_state_of_a_real_model(server, backend):
    status = server.http.get("/admin/models/gpt-4o-mini").json()
    tensors = server.http.get("/admin/models/chat/tensors").json()["data"]
    assert sum(tensor["bytes"] for tensor in tensors) == status["bytes"] < status["memory_bytes"]
    assert (len(tensors), max(tensor["shape"] for tensor in tensors)) == (272, [49152, 576])
    # 30 layers of keys and values, with 3 heads of 64.
    width = status["cache"]["bytes_per_token"] / (30 * 2 * 3 * 64)
    # libllama would convert a float32 cache in every step, and slow down as it fills.
    assert width == pytest.approx(2 if backend == "llama" else 4, rel=0.01)

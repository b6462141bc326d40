import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from backends.base import Generate
from backends.process.replicas.routing import Router
from tests.support import scripted
from tests.support.accounts import ledger
from tests.support.scripted import say
from tests.support.server import serving, wait_for
from tests.support.wire import chat, user


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    config = scripted.config(model='aliases = ["chat"]\nreplicas = 2')
    with serving(tmp_path_factory.mktemp("twins"), config) as server:
        yield server
        assert "Traceback" not in server.log


def status(server):
    return server.http.get("/admin/models/chat").json()


def test_a_prefix_draws_requests_until_its_replica_is_much_busier():
    router, request = Router(3, by_prefix=True), Generate([[7] * 100])
    assert router.choose(request, {0: 1, 1: 0, 2: 1}) == 1
    assert router.choose(Generate([[7] * 60 + [8] * 40]), {0: 0, 1: 4, 2: 0}) == 1
    for stranger in (Generate([[7] * 20 + [9] * 80]), Generate([[7] * 100], scope="another key")):
        assert router.choose(stranger, {0: 0, 1: 1, 2: 1}) == 0
    assert router.choose(request, {0: 1, 1: 5, 2: 0}) == 2
    router.forget(1)
    assert router.choose(request, {0: 0, 1: 1}) == 0
    turns = Router(3, by_prefix=False)
    assert [turns.choose(request, {0: 9, 1: 0, 2: 0}) for _ in range(4)] == [0, 1, 2, 0]


def test_conversations_spread_out_and_each_finds_its_cache(twins):
    def cached(name, turn):
        messages = [{"role": "system", "content": name * 200}, *user(say(str(turn)))]
        return chat(twins, messages).usage.prompt_tokens_details.cached_tokens

    hits = [cached(name, turn) > 200 for turn in range(3) for name in "abc"]
    assert hits == [False] * 3 + [True] * 6
    assert (status(twins)["replicas"], status(twins)["cache"]["capacity_tokens"]) == (
        ["ready"] * 2,
        2 * 16384,
    )


def test_a_death_before_the_first_token_is_retried_and_after_it_is_an_error(twins):
    create, first = twins.client.chat.completions.create, twins.workers
    speaking = create(model="chat", messages=user(say("x" * 900, 0.1)), stream=True)
    while not next(speaking).choices[0].delta.content:
        pass
    with ThreadPoolExecutor(1) as thread:
        silent = thread.submit(create, model="chat", messages=user(say("y", 2)), max_tokens=1)
        wait_for(lambda: status(twins)["active_requests"] + status(twins)["queued_requests"] == 2)
        wait_for(lambda: twins.http.get("/health").is_success)
        for worker in first:
            worker.kill()
        with pytest.raises(openai.APIError, match="was killed"):
            list(speaking)
        assert silent.result().choices[0].message.content == "y"
    [retried] = ledger(twins.folder, id=silent.result()._request_id)
    assert (retried["outcome"], retried["prompt_tokens"]) == (
        "ok",
        silent.result().usage.prompt_tokens,
    )
    [failed] = ledger(twins.folder, outcome="failed")
    assert failed["id"] == speaking.response.headers["x-request-id"]
    wait_for(lambda: status(twins)["replicas"] == ["ready"] * 2)
    assert re.search(r"worker_restarts_total.* 2.0", twins.http.get("/metrics").text)


def test_one_replica_is_enough_for_health(twins):
    (twins.folder / "refuse-to-load").touch()
    twins.workers[0].kill()
    wait_for(lambda: "told not to load" in twins.log)
    assert twins.http.get("/health").raise_for_status().json() == {"status": "degraded"}
    assert [chat(twins, say(n)).choices[0].message.content for n in "abc"] == list("abc")
    (twins.folder / "refuse-to-load").unlink()


def test_a_replica_that_fails_to_start_joins_later(tmp_path):
    (tmp_path / "refuse-once").touch()
    config = scripted.config('log_level = "debug"', 'aliases = ["chat"]\nreplicas = 2')
    with serving(tmp_path, config) as server:
        wait_for(lambda: status(server)["replicas"] == ["ready"] * 2)
        assert "a replica cannot start" in server.log
        wait_for(lambda: server.log.count("indexed the vocabulary") == 2)


@pytest.mark.parametrize("replicas", [1, 2])
def test_every_process_is_ready_for_grammars_before_one_is_sent(tmp_path, replicas):
    config = scripted.config('log_level = "debug"', f"replicas = {replicas}")
    with serving(tmp_path, config) as server:
        wait_for(lambda: server.log.count("indexed the vocabulary") == replicas)
        server.workers[0].kill()
        wait_for(lambda: server.log.count("indexed the vocabulary") == replicas + 1)

"""Two replicas on a real Ray cluster of two nodes, one of which dies under load."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import cluster, lora, scripted, tiny
from tests.support.accounts import ledger
from tests.support.scripted import say
from tests.support.server import free_port, has_gone, run, serving, wait_for
from tests.support.wire import chat, complete, user

pytestmark = pytest.mark.heavy
TOKENS = list(range(20, 40))


def workers_on(node):
    return [
        each for each in node.children(recursive=True) if "backends.process.host" in each.cmdline()
    ]


def states(server, model):
    return server.http.get(f"/admin/models/{model}").json()["replicas"]


@pytest.fixture(scope="module")
def ray():
    with cluster.running(cpus=4) as running:
        yield running


@pytest.fixture(scope="module")
def spread(ray, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spread")
    model, _ = tiny.save_model(folder / "tiny", "llama")
    lora.train(
        model, folder / "adapters" / "taught", TOKENS, 3, target_modules=["q_proj", "v_proj"]
    )
    both = 'replicas = 2\nrouting = "round_robin"'
    config = scripted.config(model=f'aliases = ["chat"]\n{both}')
    config += f'[models.real]\nsource = "{folder}/tiny:f32"\n{both}\n'
    with serving(
        folder, f'{config}[cluster]\naddress = "{ray.address}"', **cluster.VARIABLES
    ) as server:
        yield server
        assert "Traceback" not in server.log


def scores(server, model):
    [choice] = complete(server, TOKENS, model=model, echo=True, logprobs=0, max_tokens=0).choices
    return choice.logprobs.token_logprobs[1:]


def assert_both_have_the_adapter(server):
    first, second = scores(server, "taught"), scores(server, "taught")
    assert first == pytest.approx(second, abs=1e-3)
    assert sum(first) > sum(scores(server, "real")) + 1


def test_replicas_are_spread_and_everything_stays_on_loopback(spread, ray):
    assert not spread.workers
    assert [len(workers_on(node)) for node in ray.nodes] == [2, 2]
    processes = ray.root.children(recursive=True)
    ends = [end for each in processes for c in each.net_connections() for end in (c.laddr, c.raddr)]
    assert {end.ip.removeprefix("::ffff:") for end in ends if end} <= {"127.0.0.1", "::1"}


def test_a_hang_up_crosses_the_cluster(spread):
    create = spread.client.chat.completions.create
    with create(model="chat", messages=user(say("x" * 900, 0.1)), stream=True) as stream:
        while not next(stream).choices[0].delta.content:
            pass
    record = spread.record(stream.response.headers["x-request-id"])
    assert (record["outcome"], 0 < int(record["completion"]) < 100) == ("cancelled", True)


def test_a_frozen_worker_is_found_by_its_idleness_and_replaced(spread, ray):
    [worker] = [each for each in workers_on(ray.nodes[0]) if "scripted" in str(each.cmdline())]
    worker.suspend()
    wait_for(lambda: "stopped answering and used no processor" in spread.log)
    wait_for(lambda: states(spread, "chat") == ["ready"] * 2)
    assert has_gone(worker)


def test_a_node_dies_under_load_and_its_replicas_come_back_with_their_adapters(spread, ray):
    body = {"lora_name": "taught", "lora_path": "taught", "model": "real"}
    assert spread.http.post("/v1/load_lora_adapter", json=body).is_success
    # The replicas have copies of their own.
    shutil.move(spread.folder / "adapters", spread.folder / "away")
    assert_both_have_the_adapter(spread)
    shutil.move(spread.folder / "away", spread.folder / "adapters")

    def start(prompt):
        return spread.client.chat.completions.create(
            model="chat", messages=user(prompt), stream=True
        )

    def finish(stream):
        try:
            return "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        except openai.APIError as error:
            return error.message

    speaking = [start(say("x" * 4, 0.5)) for _ in range(2)]
    for stream in speaking:
        while not next(stream).choices[0].delta.content:
            pass
    silent = [start(say("y", 3)) for _ in range(4)]
    cluster.kill(ray.nodes[1])
    with ThreadPoolExecutor(6) as threads:
        texts = list(threads.map(finish, speaking + silent))
    lost, whole = sorted(texts[:2])
    assert ("lost with its Ray actor" in lost, whole, texts[2:]) == (True, "xxx", ["y"] * 4)
    for stream in speaking + silent:
        assert len(ledger(spread.folder, id=stream.response.headers["x-request-id"])) == 1
    assert chat(spread, say("on")).choices[0].message.content == "on"
    wait_for(lambda: states(spread, "chat") == states(spread, "real") == ["ready"] * 2, 180)
    assert len(workers_on(ray.nodes[0])) == 4
    assert_both_have_the_adapter(spread)


def test_a_cluster_that_is_not_there_is_named(tmp_path):
    (tmp_path / "config.toml").write_text(
        f'{scripted.config()}[cluster]\naddress = "127.0.0.1:{free_port()}"'
    )
    said = run("serve", "--port", "0", home=tmp_path, **cluster.VARIABLES).stderr
    assert "cannot join the Ray cluster" in said.splitlines()[-1]

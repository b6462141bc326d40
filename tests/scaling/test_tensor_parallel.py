"""Two gloo ranks on loopback, with a tiny random model."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest

from tests.support import tiny
from tests.support.server import (
    CHAT_MODEL,
    HEARTHGATE,
    environment,
    free_port,
    has_gone,
    run,
    serving,
    wait_for,
)
from tests.support.wire import complete

pytestmark = pytest.mark.heavy

TOKENS = np.random.default_rng(0).integers(10, 300, 200).tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    model, _ = tiny.save_model(folder, "qwen3", head_dim=16, tie_word_embeddings=True)
    config = f'[models.chat]\nsource = "{folder}"\ntensor_parallel = 2'
    return model, f"{config}\ncontext = 128\ncache_tokens = 160"


@pytest.fixture(scope="module")
def sharded(saved, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("sharded"), saved[1]) as server:
        yield server


def expected(model, tokens):
    logits = tiny.reference_logits(model, tokens)[:-1]
    return logits[range(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, axis=1)


def assert_scores_as_one_rank(server, model):
    [choice] = complete(server, TOKENS[:100], echo=True, logprobs=0, max_tokens=0).choices
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(
        expected(model, TOKENS[:100]), abs=1e-3
    )


def test_the_logits_are_those_of_one_rank_and_each_has_half(sharded, saved):
    model = saved[0]
    assert_scores_as_one_rank(sharded, model)
    held, whole = map(int, re.search(r"holds (\d+) of the (\d+) bytes", sharded.log).groups())
    projections = sum(p.nbytes for name, p in model.named_parameters() if "_proj" in name)
    assert whole == sum(p.nbytes for p in model.parameters())
    assert projections / 2 <= whole - held <= whole / 2
    cache = sharded.http.get("/admin/models/chat").json()["cache"]
    # Two layers, each with a key and a value for one of the two heads.
    assert cache["bytes_per_token"] == 2 * 2 * 16 * 4
    ranks = psutil.Process(sharded.process.pid).children(recursive=True)
    assert {
        each.laddr.ip.removeprefix("::ffff:") for rank in ranks for each in rank.net_connections()
    } == {"127.0.0.1"}


def test_forks_and_preemption_change_nothing(sharded, saved):
    def ask(prompt):
        options = {"max_tokens": 40, "temperature": 0, "ignore_eos": True, "logprobs": 0, "n": 2}
        return complete(sharded, prompt, **options)

    prompts = [TOKENS[:40] + TOKENS[100 + at : 110 + at] for at in range(3)]
    with ThreadPoolExecutor(3) as threads:
        replies = list(threads.map(ask, prompts))
    for tokens, reply in zip(prompts, replies, strict=True):
        for _ in range(40):
            tokens = [*tokens, int(tiny.reference_logits(saved[0], tokens)[-1].argmax())]
        for choice in reply.choices:
            assert choice.logprobs.token_logprobs == pytest.approx(
                expected(saved[0], tokens)[-40:], abs=1e-3
            )
    assert any(reply.usage.prompt_tokens_details.cached_tokens for reply in replies)
    assert re.search(r"preemptions_total{.*} [1-9]", sharded.http.get("/metrics").text)


def test_a_dead_rank_fails_its_requests_and_the_group_restarts(sharded, saved):
    [leader] = sharded.workers
    [follower] = leader.children()
    options = {"stream": True, "n": 32, "extra_body": {"ignore_eos": True}}
    stream = sharded.client.completions.create(model="chat", prompt=TOKENS[:5], **options)
    while not next(stream).choices[0].text:
        pass
    follower.kill()
    with pytest.raises(openai.APIError, match="lost one of its ranks"):
        list(stream)
    wait_for(lambda: sharded.http.get("/health").is_success, 180)
    assert_scores_as_one_rank(sharded, saved[0])
    ranks = psutil.Process(sharded.process.pid).children(recursive=True)
    sharded.process.kill()
    wait_for(lambda: all(map(has_gone, [leader, *ranks])))


def test_ranks_that_torchrun_would_start_find_each_other(saved, tmp_path):
    (tmp_path / "config.toml").write_text(saved[1])
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port() - 1)}
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    options = {"env": environment(tmp_path, RANK="1", **shared), "cwd": tmp_path}
    with subprocess.Popen([HEARTHGATE, "serve"], **options) as other:
        try:
            with serving(tmp_path, RANK="0", **shared) as server:
                assert not server.workers[0].children()
                assert_scores_as_one_rank(server, saved[0])
        finally:
            other.kill()


def test_heads_that_do_not_divide_are_refused(home, tmp_path):
    (tmp_path / "config.toml").write_text(
        f'[models.a]\nsource = "{CHAT_MODEL}"\ntensor_parallel = 2'
    )
    said = run("serve", "--port", "0", home=home, cwd=tmp_path).stderr
    assert "must divide its 9 attention heads and 3 KV heads" in said.splitlines()[-1]

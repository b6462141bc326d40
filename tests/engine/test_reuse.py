"""A prompt is read once on every kind of real cache, and the reply is the one it would have had."""

from dataclasses import replace

import pytest

from backends.base import Sampling
from tests.support.chats import OPENING, SYSTEM, THINK, text, turn
from tests.support.driving import Eager, greedy, recompute, run
from tests.support.runtimes import llama_runtime
from tests.support.scripted import END, PIECES, numbering_engine
from tests.support.tiny_deepseek import deepseek_runtime
from tests.support.tiny_gguf import GGUF_KINDS, RARE_KINDS
from tests.support.torch_models import model_of, runtime_of

CAPACITY = 2048
TORCH_KINDS = {"torch-delta": "qwen3_5_text", "torch-mamba": "mamba2", "torch-window": "gpt_oss"}
KINDS = [
    pytest.param(kind, marks=() if kind in ("window", "delta-hybrid") else pytest.mark.heavy)
    for kind in [*GGUF_KINDS, *RARE_KINDS, "compressed", *TORCH_KINDS]
]


@pytest.fixture(scope="module", params=KINDS)
def runtimes(request, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("runtime") for _ in range(2)]
    if name := TORCH_KINDS.get(request.param):
        sizes = {"capacity": CAPACITY, "context": CAPACITY, "windows": 700}
        return [runtime_of(model_of(name, vocab_size=len(PIECES)), **sizes) for _ in folders]
    if request.param == "compressed":
        return [deepseek_runtime(folder, CAPACITY) for folder in folders]
    return [llama_runtime(request.param, folder, CAPACITY, max_running=8) for folder in folders]


class Client:
    def __init__(self, runtime, fresh):
        self.engine, self.fresh = numbering_engine(runtime, CAPACITY), fresh

    def ask(self, *requests):
        """The share of each prompt that was reused, once every logprob has been checked."""
        outcomes = run(self.engine, *requests)
        for request, outcome in zip(requests, outcomes, strict=True):
            assert outcome.error is None
            for scores in outcome.scores.values():
                self.reply = [int(score.piece) for score in scores]
                expected = recompute(self.fresh, request.prompts[0], self.reply)
                assert [score.logprob for score in scores] == pytest.approx(expected, abs=0.05)
        return [each.usage.cached_tokens / each.usage.prompt_tokens for each in outcomes]


@pytest.fixture
def client(runtimes):
    for slot in range(runtimes[0].slots):
        runtimes[0].truncate(slot, 0)
    return Client(*runtimes)


def test_nine_tenths_are_reused_by_a_repeat_a_next_turn_and_a_new_chat(client):
    chat = SYSTEM + turn(1, 20)
    # The thought is long enough to take the prompt out of a sliding window's cache.
    first = greedy(chat + OPENING + THINK, 140)
    assert client.ask(first) == [0]
    assert client.ask(first)[0] >= 0.9
    # The template drops the thought.
    chat += turn(2, 10) + turn(3, 10)
    assert client.ask(greedy(chat + OPENING + THINK, 20))[0] >= 0.9
    # Here it keeps the reply as it was written.
    chat += [*OPENING, *THINK, *client.reply, END, 10, *turn(4, 10)]
    assert client.ask(greedy(chat + OPENING))[0] > 0.95
    assert client.ask(greedy(SYSTEM + turn(5, 20) + OPENING + THINK))[0] >= 0.9


def test_requests_that_come_together_and_samples_share_one_reading(client):
    requests = [greedy(text(0, 300) + text(seed, 10)) for seed in range(1, 4)]
    requests[2] = replace(requests[2], n=3, sampling=Sampling(seed=1))
    assert client.ask(*requests) == [0, 300 / 310, 300 / 310]


def test_wrong_drafts_leave_no_trace_in_the_reply_or_in_the_next_turn(client):
    speculator, prompt = client.engine.speculator, turn(0, 60) + OPENING
    client.ask(greedy(prompt, 100))
    prediction = [5 if at % 11 == 10 else token for at, token in enumerate(client.reply)]
    speculator.most, speculator._pricing = 6, Eager()
    client.ask(greedy(prompt, 100, prediction=prediction), greedy(prompt[:50], 30))
    assert 30 < speculator.kept < speculator.drafted
    assert client.ask(greedy(prompt + client.reply + turn(1, 5)))[0] > 0


@pytest.mark.parametrize("kind", ["delta-hybrid", "recurrent"])
def test_a_model_with_a_state_runs_more_than_a_few_requests_at_once(kind, tmp_path):
    engine = numbering_engine(llama_runtime(kind, tmp_path, 512, max_running=None), 512)
    for job in range(20):
        engine.add(job, greedy([20 + job, 30]), 0.0)
    engine.step()
    assert engine.load().active == 20

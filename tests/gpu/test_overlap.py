"""Running a step ahead of the engine must change nothing that the engine sees."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from backends.base import Sampling
from backends.engine.runtime import Chunk
from backends.pytorch import packing
from backends.pytorch.layer_ops import LayerOps
from backends.pytorch.limits import Limits
from backends.pytorch.overlap import OverlappingRuntime
from backends.pytorch.preparation import prepare
from tests.support import scripted, tiny
from tests.support.driving import Eager, finish, greedy, run
from tests.support.torch_models import ARCHITECTURES, DEVICE

pytestmark = pytest.mark.heavy
CONTEXT = 96


class PlainGraphs:
    """One buffer of logits, as graphs have, around SDPA: Triton's interpreter is too slow."""

    largest = 8

    def __init__(self, runtime):
        self.logits = torch.empty((self.largest, len(scripted.PIECES)), device=DEVICE)
        self.runtime, self.early_rows = runtime, 0

    def __call__(self, columns, tokens=None):
        inputs = torch.from_numpy(columns).to(DEVICE)
        if tokens is not None:
            inputs[packing.TOKENS] = tokens
            self.early_rows += len(tokens)
        firsts = columns[:, columns[packing.OFFSETS] == 0]
        facts = firsts[[packing.SLOTS, packing.INDICES, packing.COUNTS]].T.tolist()
        chunks = [Chunk(slot, start, [0] * count, count) for slot, start, count in facts]
        rows = self.logits.fill_(torch.nan)[: columns.shape[1]]
        return rows.copy_(self.runtime._run(inputs, chunks))


def runtime_for(model_type, capacity=256, windows=None, **config):
    model = tiny.random_model(model_type, vocab_size=len(scripted.PIECES), **config).to(DEVICE)
    layers = prepare(model, CONTEXT)
    limits = Limits(CONTEXT, capacity, 4, 64, "auto", windows, 10**8)
    return OverlappingRuntime(model, layers, limits)


def plain_engine(overlaps, *arguments, **config):
    runtime = runtime_for(*arguments, **config)
    runtime.path, runtime._graphs, runtime._ops = "graphs", PlainGraphs(runtime), LayerOps
    runtime.overlaps = overlaps
    return scripted.engine(runtime, CONTEXT)


def traffic(engine, seed):
    """Requests that arrive, end, slide, share prefixes and are cancelled while others run."""
    chance, events = random.Random(seed), []
    for job in range(9):
        prompt = [*range(20, 20 + chance.choice([1, 30])), *chance.choices(range(20, 90), k=4)]
        sampling = chance.choice([Sampling(0), Sampling(top_p=0.7, seed=job, presence_penalty=1)])
        request = greedy(prompt, chance.randint(2, 24), sampling=sampling, n=chance.choice([1, 2]))
        request = replace(request, stop_tokens=chance.sample(range(20, 200), 8))
        if job == 4:
            request = greedy([*prompt, *[30] * (CONTEXT - 3 - len(prompt))], 12, anchor=4)
        if job == 6:
            request = greedy(prompt, 12, prediction=chance.choices(range(20, 90), k=12))
        engine.add(job, request, 0.0)
        for _ in range(chance.randint(1, 12)):
            events += engine.step() if engine.busy else []
        if job == 2:
            events += engine.cancel(job)
    outcomes = finish(engine, events)
    assert not any(each.error for each in outcomes.values())
    return [row for job in sorted(outcomes) for _, row in sorted(outcomes[job].scores.items())]


@pytest.mark.parametrize(
    ("model_type", "capacity", "windows"),
    [("llama", 256, None), ("llama", CONTEXT + 2, None), ("gemma2", 400, 330)],
)
def test_replies_are_the_same_with_and_without(model_type, capacity, windows, monkeypatch):
    # Or how a prompt is cut would depend on the clock.
    monkeypatch.setattr("backends.engine.pace.Pace.tokens_beside_streams", 32)
    replies = []
    for overlaps in (False, True):
        engine = plain_engine(overlaps, model_type, capacity, windows, **ARCHITECTURES[model_type])
        engine.speculator.most, engine.speculator._pricing = 3, Eager()
        replies.append(traffic(engine, seed=capacity))
        assert (engine.runtime._graphs.early_rows > 30) == overlaps
        while engine.scheduler.cache.evict():
            pass
        assert all(group.cells.free == group.capacity for group in engine.runtime.cache.groups)
    without, overlapped = ([score for row in each for score in row] for each in replies)
    assert [score.token for score in without] == [score.token for score in overlapped]
    differences = [a.logprob - b.logprob for a, b in zip(without, overlapped, strict=True)]
    assert np.abs(differences).max() < 1e-3


def test_a_step_that_ran_ahead_is_not_run_again():
    engine, passes = plain_engine(True, "llama"), []
    engine.runtime._model.register_forward_hook(lambda *_: passes.append(1))
    [outcome] = run(engine, greedy([20], 10))
    # The last runs ahead of a reply that has ended.
    assert (outcome.usage.completion_tokens, len(passes)) == (10, 11)


@pytest.fixture
def with_graphs(monkeypatch):
    pytest.importorskip("triton")
    if DEVICE.type == "cpu":
        monkeypatch.setattr("backends.pytorch.triton_method._ENOUGH_PROGRAMS", 1)
        tile = {"ROWS": 64, "COLUMNS": 64}
        monkeypatch.setattr("backends.pytorch.triton_ops.row_tile", lambda _: tile)
    runtime = runtime_for("llama", num_hidden_layers=1)
    runtime.use("graphs")
    return runtime


def test_real_graphs_pass_the_check_and_write_the_same(with_graphs, caplog):
    requests = [greedy([20, 21 + i], 2 + i) for i in range(2)]
    expected = run(scripted.engine(runtime_for("llama", num_hidden_layers=1), CONTEXT), *requests)
    with_graphs.speed_up()
    assert (with_graphs.overlaps, caplog.text) == (True, "")
    actual = run(scripted.engine(with_graphs, CONTEXT), *requests)
    assert [[s.token for s in each.scores[0]] for each in actual] == [
        [s.token for s in each.scores[0]] for each in expected
    ]


def test_tokens_that_do_not_reach_the_next_step_are_caught_at_load(caplog):
    runtime = plain_engine(False, "llama").runtime
    right = runtime._graphs
    runtime._graphs = lambda columns, tokens=None: right(columns)
    runtime._graphs.largest = right.largest
    runtime.speed_up()
    assert not runtime.overlaps
    assert "not using overlapped steps: ArithmeticError" in caplog.text
    assert runtime.cells.free == runtime.capacity

"""Turns between owners, caches kept apart, and the count of what the cache holds."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.base import Adapter
from backends.engine import generation
from backends.engine.turns import STEPS_PER_ADAPTER
from tests.support import scripted
from tests.support.driving import assert_idle, finish, greedy, run
from tests.support.scripted import ScriptedRuntime


def order_of_ending(engine, owners):
    for job, owner in enumerate(owners):
        engine.add(job, greedy([job % 256], 3, owner=owner), 0.0)
    return "".join(owners[job] for job in finish(engine))


def test_owners_take_turns():
    engine = scripted.engine(ScriptedRuntime(max_running=1))
    assert order_of_ending(engine, "a" * 200 + "bbbcc").startswith("abcabcabaa")


def test_the_owner_with_the_fewest_running_gets_the_next_place():
    engine = scripted.engine(ScriptedRuntime(max_running=4))
    for job in range(3):
        engine.add(1000 + job, greedy([job], 100, owner="a"), 0.0)
    engine.step()
    for job, owner in enumerate("aaabbb"):
        engine.add(job, greedy([job], 3, owner=owner), 0.0)
    assert list(finish(engine))[:4] == [3, 4, 5, 0]


@pytest.mark.parametrize("room", [{"max_running": 4}, {"capacity": 150}], ids=["places", "cache"])
def test_an_owner_who_has_taken_all_the_room_keeps_no_other_waiting(room):
    engine, events = scripted.engine(runtime := ScriptedRuntime(**room)), []
    many = [greedy([job], 100, owner="a") for job in range(6)]
    for job, request in enumerate(many):
        engine.add(job, request, 0.0)
    for _ in range(30):
        events += engine.step()
    engine.add(9, greedy([9], 5, owner="b"), 0.0)
    outcomes = finish(engine, events)
    assert next(iter(outcomes)) == 9
    assert_idle(engine, runtime)
    alone = run(scripted.engine(ScriptedRuntime()), *many)
    assert [outcomes[job].scores for job in range(6)] == [each.scores for each in alone]


@pytest.mark.parametrize(
    ("many", "per_reply", "slowdown", "rests"),
    [(20, 0.2, 1.5, True), (20, 0.01, 1.2, False), (4, 0.2, 1.67, False)],
    ids=["cpu", "gpu", "few"],
)
def test_many_replies_of_one_owner_slow_anothers_by_half_at_most(
    monkeypatch, many, per_reply, slowdown, rests
):
    engine = scripted.engine(runtime := ScriptedRuntime(max_running=32))
    runtime.batch_rows = 32

    def clock():
        return sum(1 + per_reply * len(chunks) for chunks in runtime.passes)

    monkeypatch.setattr(generation, "time", SimpleNamespace(perf_counter=clock, monotonic=clock))
    engine.add(0, greedy([0], 1000, owner="a", n=many), 0.0)
    engine.add(1, greedy([1], 100, owner="b"), 0.0)
    while not any(event.done for event in engine.step()):
        pass
    assert clock() / (100 * (1 + per_reply)) == pytest.approx(slowdown, abs=0.06)
    assert (sum(len(chunks) == 1 for chunks in runtime.passes) > 2) == rests


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("steps_before", range(4, 8))
def test_many_replies_go_on_while_a_prompt_is_read(monkeypatch, background, steps_before):
    engine = scripted.engine(runtime := ScriptedRuntime(max_running=16, batch_tokens=16))

    def clock():
        return sum(1 + len(chunks) for chunks in runtime.passes)

    monkeypatch.setattr(generation, "time", SimpleNamespace(perf_counter=clock, monotonic=clock))
    engine.add(0, greedy([0], 1000, owner="a", n=6), 0.0)
    engine.add(1, greedy([1], 1000, owner="b"), 0.0)
    for _ in range(steps_before):
        engine.step()
    engine.add(2, greedy([2] * 900, owner="c", background=background), 0.0)
    for _ in range(40):
        engine.step()
    assert sum(len(chunks) == 8 for chunks in runtime.passes) >= 8


def test_a_full_cache_preempts_the_owner_who_runs_the_most():
    engine = scripted.engine(ScriptedRuntime(capacity=100))
    for job in range(4):
        engine.add(job, greedy([job], 40, owner="a"), 0.0)
    engine.step()
    engine.add(9, greedy([9], 40, owner="b"), 0.0)
    while not engine.load().preemptions:
        engine.step()
    assert [sequence.owner for sequence in engine.scheduler.running] == list("aaab")


@pytest.mark.parametrize("max_running", [5, 8])
def test_a_full_cache_does_not_spin_while_an_owner_waits_for_a_prefix(max_running):
    class Impatient(ScriptedRuntime):
        tries = 0

        def forward(self, chunks):
            self.tries += 1
            assert self.tries < 1000
            return super().forward(chunks)

    for capacity in (205, 215):
        engine = scripted.engine(runtime := Impatient(capacity, max_running, batch_tokens=512))
        engine.add(0, greedy([1], 12, n=6, owner="a"), 0.0)
        events = [event for _ in range(8) for event in engine.step()]
        engine.add(1, greedy(range(195), 2, n=2, owner="b"), 0.0)
        assert [each.error for each in finish(engine, events).values()] == [None, None]
        assert_idle(engine, runtime)


def test_scopes_share_nothing_even_when_they_arrive_together():
    engine = scripted.engine(ScriptedRuntime())
    for expected in ([0, 0, 99], [99, 99, 99]):
        outcomes = run(engine, *(greedy(range(100), scope=scope) for scope in "aba"))
        assert [outcome.usage.cached_tokens for outcome in outcomes] == expected


def test_a_prompt_is_counted_only_as_far_as_it_was_read():
    engine = scripted.engine(ScriptedRuntime(batch_tokens=64))
    engine.add(0, greedy(range(200), n=2), 0.0)
    engine.step()
    assert engine.cancel(0)[0].usage.prompt_tokens == 64


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=30), st.integers(1, 3))))
def test_the_load_counts_each_shared_token_once(requests):
    runtime = ScriptedRuntime(capacity=120, max_running=4, batch_tokens=16)
    engine = scripted.engine(runtime)
    while requests or engine.busy:
        if requests:
            prompt, n = requests.pop()
            engine.add(len(requests), greedy(prompt, 5, n=n), 0.0)
        engine.step()
        load = engine.load()
        assert load.cache_running + load.cache_parked == runtime.used


@pytest.mark.parametrize("mixes", [False, True])
def test_adapters_run_side_by_side_and_share_no_prefix(mixes):
    runtime = ScriptedRuntime()
    runtime.mixes_adapters = mixes
    adapters = [None, None, Adapter("a", "", ""), Adapter("b", "", "")]
    requests = [greedy(range(20), 60, adapter=adapter) for adapter in adapters]
    outcomes = run(scripted.engine(runtime), *requests)
    assert [each.usage.cached_tokens for each in outcomes] == [0, 19, 0, 0]
    for request, outcome in zip(requests, outcomes, strict=True):
        assert outcome.scores == run(scripted.engine(ScriptedRuntime()), request)[0].scores
    span = 2 if mixes else 3 * STEPS_PER_ADAPTER
    for start in range(50):
        passes = runtime.passes[start : start + span]
        assert {chunk.adapter for chunks in passes for chunk in chunks} == {"", "a", "b"}

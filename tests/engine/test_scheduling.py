"""The scripted runtime's replies hash its whole cache, so they are right only if it is."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.base import Sampling
from backends.engine.pace import FEWEST_TOKENS
from backends.engine.runtime import OutOfMemoryError
from tests.support import scripted
from tests.support.driving import Steady, assert_idle, computed, finish, greedy, recompute, run
from tests.support.runtimes import CAPACITY, RUNTIMES
from tests.support.scripted import CACHE_KINDS, ScriptedRuntime, numbering_engine

PREFIX = list(range(100, 200))


def make(context=256, **options):
    runtime = ScriptedRuntime(**options)
    return scripted.engine(runtime, context), runtime


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine, runtime = make()
    outcomes = run(engine, *(greedy([*PREFIX, i, i], max_tokens=1) for i in range(6)))
    assert computed(runtime) == len(PREFIX) + 6 * 2
    assert [each.usage.cached_tokens for each in outcomes] == [0] + [len(PREFIX)] * 5


@pytest.mark.parametrize("rewinds", [True, False])
@pytest.mark.parametrize("length", [3, 100])
def test_samples_fork_from_one_prefill(rewinds, length):
    engine, runtime = make(rewinds=rewinds)
    [outcome] = run(engine, greedy(PREFIX[:length], max_tokens=1, n=4, sampling=Sampling()))
    assert computed(runtime) == length - 1 + 4
    assert (outcome.usage.prompt_tokens, outcome.usage.cached_tokens) == (length, 0)


def test_a_long_prompt_is_chunked_and_does_not_hold_a_stream_up():
    engine, runtime = make(batch_tokens=16)
    engine.add(0, greedy([1], max_tokens=50), 0.0)
    events = engine.step()
    engine.add(1, greedy(PREFIX, max_tokens=1), 0.0)
    finish(engine, events)
    assert [[len(c.tokens) for c in chunks] for chunks in runtime.passes[1:7]] == [[1, 15]] * 6


def test_a_conversation_continues_from_its_last_turn_and_replaces_it():
    engine, _ = make()
    [first] = run(engine, greedy(PREFIX))
    reply = [scripted.PIECES.index(score.piece) for score in first.scores[0]]
    [second] = run(engine, greedy([*PREFIX, *reply, 1, 2]))
    assert second.usage.cached_tokens == len(PREFIX) + len(reply) - 1
    assert len(engine.scheduler.cache.parked) == 1


def test_the_least_recently_used_prompt_is_evicted_first():
    engine, _ = make(capacity=100)
    first, second, third = ([start] * 40 for start in (1, 2, 3))
    for prompt in (first, second, [*first, 9], third):
        run(engine, greedy(prompt, max_tokens=1))
    cached = [run(engine, greedy(p, max_tokens=1))[0].usage.cached_tokens for p in (first, second)]
    assert cached == [39, 0]


def test_a_full_cache_preempts_the_newest_without_thrashing():
    engine, runtime = make(capacity=128, context=128)
    requests = [greedy([i] * 20, max_tokens=80) for i in range(5)]
    for job, request in enumerate(requests):
        engine.add(job, request, 0.0)
    outcomes = finish(engine)
    assert list(outcomes) == [0, 1, 2, 3, 4]
    assert 5 * 99 < computed(runtime) < 2 * 5 * 99
    for job, request in enumerate(requests):
        assert outcomes[job].scores == run(make()[0], request)[0].scores


def test_cancelling_takes_effect_before_the_next_pass_and_frees_waiters():
    engine, runtime = make(batch_tokens=16)
    for job in range(2):
        engine.add(job, greedy([*PREFIX, job]), 0.0)
    engine.step()
    [last] = engine.cancel(0)
    assert (last.done, engine.cancel(0)) == (True, [])
    assert finish(engine)[1].usage.cached_tokens == 16
    assert all(len(chunks) == 1 for chunks in runtime.passes)
    assert_idle(engine, runtime)


def test_running_out_of_memory_fails_only_the_largest_request():
    class Cramped(ScriptedRuntime):
        def forward(self, chunks):
            if sum(len(chunk.tokens) for chunk in chunks) > 30:
                raise OutOfMemoryError("no memory")
            return super().forward(chunks)

    runtime = Cramped()
    engine = scripted.engine(runtime)
    outcomes = run(engine, greedy([1] * 5), greedy([2] * 40), greedy([3] * 5))
    assert [outcome.error for outcome in outcomes] == [None, "no memory", None]
    assert_idle(engine, runtime)


_requests = st.builds(
    lambda stem, length, tail, **options: greedy(([stem] * length) + tail, **options),
    stem=st.integers(1, 2),
    length=st.sampled_from([0, 5, 30, 40]),
    tail=st.lists(st.integers(1, 3), min_size=1, max_size=6),
    max_tokens=st.integers(0, 30),
    n=st.integers(1, 3),
    score_prompt=st.booleans(),
    background=st.booleans(),
    prediction=st.sampled_from([[], [1]]),
    sampling=st.sampled_from([Sampling(temperature=0), Sampling(seed=1, frequency_penalty=1)]),
)


@settings(max_examples=200)
@given(
    plan=st.lists(
        st.tuples(_requests, st.integers(0, 6), st.none() | st.integers(0, 7)), max_size=8
    ),
    capacity=st.sampled_from([64, 100, 1000]),
    max_running=st.sampled_from([1, 3, 20]),
    batch_tokens=st.sampled_from([8, 64]),
    kind=st.sampled_from(CACHE_KINDS),
)
@pytest.mark.heavy
def test_any_traffic_gives_what_each_request_gives_alone(plan, kind, **options):
    engine, runtime = make(context=64, **kind, **options)
    if kind != {"rewinds": False}:
        engine.speculator.most, engine.speculator.looks_up = 4, True
        engine.speculator._pricing = Steady(redoes=not runtime.rewinds)
    events, cancelled = [], set()
    for job, (request, steps, victim) in enumerate(plan):
        if request.prediction:
            # Right but for one token, so that drafts are both kept and dropped.
            [alone] = run(make(context=64)[0], replace(request, score_prompt=False))
            right = [scripted.PIECES.index(score.piece) for score in alone.scores[0]]
            request = replace(request, prediction=[*right[:5], 1, *right[6:]])
        engine.add(job, request, 0.0)
        for _ in range(steps):
            events += engine.step() if engine.busy else []
        if victim is not None and (last := engine.cancel(victim)):
            events += last
            cancelled.add(victim)
    outcomes = finish(engine, events)
    assert sorted(outcomes) == list(range(len(plan)))
    for job in outcomes.keys() - cancelled:
        [alone] = run(make(context=64)[0], plan[job][0])
        assert (outcomes[job].error, outcomes[job].scores) == (None, alone.scores)
        assert outcomes[job].usage.completion_tokens == alone.usage.completion_tokens
    assert_idle(engine, runtime)


@pytest.mark.parametrize("name", [name for name in RUNTIMES if name != "scripted"])
def test_real_caches_give_right_results_under_reuse_and_pressure(name, tmp_path_factory):
    runtime, fresh = (RUNTIMES[name](tmp_path_factory.mktemp("runtime")) for _ in range(2))
    engine = numbering_engine(runtime, CAPACITY)
    random = np.random.default_rng(1)
    stems = random.integers(10, 250, (2, 70)).tolist()
    reused = 0
    for _ in range(3):
        prompts = [[*stems[i % 2][: random.integers(20, 70)], i + 10] for i in range(5)]
        outcomes = run(engine, *(greedy(p, max_tokens=60, n=2) for p in prompts))
        for prompt, outcome in zip(prompts, outcomes, strict=True):
            reused += outcome.usage.cached_tokens
            for scores in outcome.scores.values():
                reply = [int(score.piece) for score in scores]
                expected = recompute(fresh, prompt, reply)
                assert [score.logprob for score in scores] == pytest.approx(expected, abs=0.05)
        stems[0] = prompt + reply[:5]
    assert reused > 0
    # Only a purely recurrent cache cannot fill.
    assert engine.load().preemptions or name.endswith("recurrent")


def test_a_long_prompt_goes_in_small_steps_only_while_a_reply_is_being_written():
    engine, runtime = make(1024, batch_tokens=256)
    engine.scheduler.pace.learn(256, 10**6)
    run(engine, greedy([1] * 256, max_tokens=1))
    assert len(runtime.passes[0][0].tokens) == 255
    engine.add(0, greedy([2], max_tokens=20), 0.0)
    engine.step()
    engine.add(1, greedy([4] * 256, max_tokens=1), 0.0)
    engine.step()
    assert [len(chunk.tokens) for chunk in runtime.passes[-1]] == [1, FEWEST_TOKENS]


def test_short_prompts_are_not_cut_for_the_sake_of_a_stream():
    engine, runtime = make(1024, batch_tokens=256)
    engine.scheduler.pace.learn(256, 10**6)
    engine.add(0, greedy([2], max_tokens=20), 0.0)
    engine.step()
    # A greedy prompt's last token goes in a step of its own.
    short = FEWEST_TOKENS * 3 // 4
    for job in range(1, 5):
        engine.add(job, greedy([10 + job] * (short + 1), max_tokens=1), 0.0)
    engine.step()
    assert [len(chunk.tokens) for chunk in runtime.passes[-1]] == [1, short, short]


def test_a_live_request_takes_a_place_from_the_background_and_most_of_each_step():
    engine, runtime = make(max_running=4)
    for job in range(6):
        engine.add(job, greedy([10 + job] * 20, max_tokens=30, background=True), 0.0)
    events = [event for _ in range(5) for event in engine.step()]
    assert len(runtime.passes[-1]) == 4
    engine.add(6, greedy([1, 2], max_tokens=10), 0.0)
    outcomes = finish(engine, events)
    assert next(iter(outcomes)) == 6
    assert list(runtime.passes[5][0].tokens) == [1]
    assert [len(chunks) for chunks in runtime.passes[5:16]] == [2] * 11
    # The one that gave way went on from where it was.
    assert computed(runtime) == 6 * 49 + 11
    assert_idle(engine, runtime)


@pytest.mark.parametrize("background", [0, 1])
def test_the_share_of_the_background_leaves_room_for_drafts(background):
    engine, _ = make(batch_tokens=64)
    engine.add(0, greedy([1]), 0.0)
    if background:
        engine.add(1, greedy([2] * 100, background=True), 0.0)
    assert engine.scheduler.schedule().tokens_left == 63 - background

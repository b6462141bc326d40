"""A tree's logprobs, against each of its paths read alone."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.base import Score
from backends.engine.runtime import Chunk
from backends.engine.sampler import log_probabilities
from gateway.inference.decisions.tree import Fan, Forest, Path
from tests.support import scripted
from tests.support.driving import assert_idle, computed, finish, greedy, run
from tests.support.runtimes import RUNTIMES
from tests.support.scripted import PIECES, ScriptedRuntime

TRUNK = list(range(100, 140))
# Answers that share their starts, or begin one another.
ANSWERS = [[30], [30, 31], [30, 32, 33], [30, 32, 34, 35], [36, 37]]


def fan(cue, answers):
    return Fan(cue, [[Path(tokens)] for tokens in answers])


FANS = [fan([cue, 11], ANSWERS) for cue in range(20, 26)]


def planted(fans, *trunks):
    forest = Forest()
    for trunk in trunks or [TRUNK]:
        forest.plant(trunk, fans)
    return forest


def totals(forest, logprobs):
    return [each.logprob for each in forest.totals(logprobs)]


def brute_force(runtime, before, answer):
    rows = runtime.forward([Chunk(0, 0, before + answer[:-1], len(answer))])
    rows = [log_probabilities(np.asarray(row)) for row in rows]
    runtime.truncate(0, 0)
    return sum(float(row[token]) for row, token in zip(rows, answer, strict=True))


@pytest.mark.parametrize("kind", RUNTIMES)
def test_every_runtime_scores_a_tree_as_it_does_each_path(kind, tmp_path):
    runtime, forest = RUNTIMES[kind](tmp_path), planted(FANS)
    expected = [brute_force(runtime, TRUNK + each.cue, a) for each in FANS for a in ANSWERS]
    [outcome] = run(scripted.engine(runtime, 64), Score(forest.stretches))
    assert totals(forest, outcome.logprobs) == pytest.approx(expected, abs=0.05)
    assert np.std(expected[1::5]) > 0.1


def test_each_shared_token_is_read_once_and_only_the_trunk_stays_cached():
    runtime, forest = ScriptedRuntime(max_running=16), planted(FANS)
    engine = scripted.engine(runtime)
    [first] = run(engine, Score(forest.stretches))
    assert computed(runtime) == first.usage.prompt_tokens == forest.tokens == len(TRUNK) + 6 * 6
    assert first.usage.passes == len(runtime.passes) <= 5
    assert runtime.used == len(TRUNK)
    [second] = run(engine, Score(planted(FANS, [*TRUNK[:30], 1, 2, 3]).stretches))
    assert second.usage.cached_tokens == 30


def test_a_last_token_that_may_run_on_counts_all_that_start_like_it():
    runtime, space = ScriptedRuntime(), PIECES.index(b" ")
    like_it = [space, PIECES.index(b" two"), PIECES.index(b" three")]
    each = [brute_force(runtime, TRUNK, [5, token]) for token in like_it]
    forest = planted([Fan([], [[Path([5, space], True)], [Path([5, space])]])])
    [outcome] = run(scripted.engine(runtime), Score(forest.stretches))
    assert totals(forest, outcome.logprobs) == pytest.approx([np.logaddexp.reduce(each), each[0]])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("cutoff", [0.05, 0.25])
def test_only_answers_far_below_the_best_are_left_unread(seed, cutoff):
    rng, runtime = np.random.default_rng(seed), ScriptedRuntime(max_running=8)
    answers = sorted({(*rng.integers(20, 50, rng.integers(1, 4)).tolist(), 9) for _ in range(60)})
    fans = [fan([cue, 11], map(list, answers))._replace(is_prunable=True) for cue in (20, 21)]
    forest, engine = planted([*fans, FANS[2]]), scripted.engine(runtime)
    [whole] = run(engine, Score(forest.stretches, rivals=forest.rivals))
    [cut] = run(engine, Score(forest.stretches, rivals=forest.rivals, cutoff=cutoff))
    assert cut.usage.prompt_tokens < whole.usage.prompt_tokens == forest.tokens
    exact, given = np.array(totals(forest, whole.logprobs)), np.array(forest.totals(cut.logprobs))
    assert not given[2 * len(answers) :, 1].any()
    for own in (slice(len(answers)), slice(len(answers), 2 * len(answers))):
        logprobs, is_estimate = given[own, 0], given[own, 1].astype(bool)
        assert logprobs[~is_estimate] == pytest.approx(exact[own][~is_estimate])
        assert logprobs.argmax() == exact[own].argmax()
        limit = exact[own].max() + np.log(cutoff)
        assert (np.maximum(logprobs, exact[own])[is_estimate] < limit).all()
    assert_idle(engine, runtime)


def test_a_cutoff_does_not_make_prompts_that_crowd_each_other_out_be_read_again():
    rng, runtime, forest = np.random.default_rng(1), ScriptedRuntime(400, max_running=8), Forest()
    answers = sorted({(*rng.integers(20, 30, 3).tolist(), 9) for _ in range(77)})
    choice = fan([20, 11], map(list, answers))._replace(is_prunable=True)
    for _ in range(3):
        forest.plant(rng.integers(20, 250, 200).tolist(), [choice])
    request = Score(forest.stretches, rivals=forest.rivals, cutoff=0.05)
    [outcome] = run(scripted.engine(runtime, 256), request)
    assert 600 < outcome.usage.prompt_tokens <= computed(runtime) < forest.tokens + 200


def test_a_stream_gets_a_token_in_every_pass_of_a_wide_tree():
    runtime = ScriptedRuntime()
    engine = scripted.engine(runtime)
    wide = planted([fan([], [[first, 9, 9] for first in range(200)])])
    engine.add(0, Score(wide.stretches), 0.0)
    events = engine.step() + engine.step()
    engine.add(1, greedy([1, 2], max_tokens=10), 0.0)
    # A greedy prompt's last token has a pass of its own.
    events += [event for _ in range(11) for event in engine.step()]
    assert [event.job for event in events if event.done] == [1]
    assert len(finish(engine, events)[0].logprobs) == 600


def test_a_trunk_that_a_chat_crowds_out_is_not_read_again_for_each_wave():
    runtime = ScriptedRuntime(capacity=330, max_running=16)
    engine, trunk = scripted.engine(runtime, 256), list(range(200))
    forest = planted([fan([first, 9, 9], [[1], [2]]) for first in range(100)], trunk)
    engine.add(0, Score(forest.stretches), 0.0)
    events = [event for _ in range(6) for event in engine.step()]
    engine.add(1, greedy([7] * 125, max_tokens=4), 0.0)
    assert finish(engine, events)[0].error is None
    assert engine.scheduler.preemptions
    assert computed(runtime) < 2 * (forest.tokens + 129)


def test_a_model_that_forks_only_at_its_tip_keeps_the_trunk_of_a_deep_tree():
    runtime, trunk = ScriptedRuntime(max_running=4, rewinds=False), list(range(200))
    forest = planted([fan([], list(map(list, product([1, 2, 3], repeat=6))))], trunk)
    run(scripted.engine(runtime), Score(forest.stretches))
    assert sum(chunk.start == 0 for chunks in runtime.passes for chunk in chunks) == 1


@settings(max_examples=60)
@given(
    answers=st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=6), min_size=1, max_size=40),
    capacity=st.integers(48, 120),
    max_running=st.integers(1, 8),
    kind=st.sampled_from(scripted.CACHE_KINDS),
    cancel_after=st.integers(0, 12),
)
def test_waves_evictions_and_neighbours_change_nothing(
    answers, capacity, max_running, kind, cancel_after
):
    trunks = [TRUNK, TRUNK[:20][::-1]]
    runtime = ScriptedRuntime(capacity, max_running, **kind)
    expected = [brute_force(runtime, trunk, each) for trunk in trunks for each in answers]
    engine, forest = scripted.engine(runtime, 48), planted([fan([], answers)], *trunks)
    for job, request in enumerate([Score(forest.stretches)] * 2 + [greedy([7] * 20, 20)]):
        engine.add(job, request, 0.0)
    events = [event for _ in range(cancel_after) if engine.busy for event in engine.step()]
    outcomes = finish(engine, events + engine.cancel(0))
    assert totals(forest, outcomes[1].logprobs) == pytest.approx(expected)
    assert outcomes[0].usage.prompt_tokens <= outcomes[1].usage.prompt_tokens == forest.tokens
    assert outcomes[2].error is None
    assert_idle(engine, runtime)

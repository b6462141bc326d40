"""A tree's logprobs, against each of its paths read alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.base import Score
from backends.engine.runtime import Chunk
from backends.engine.sampler import log_probabilities
from gateway.decisions.tree import Forest, Path
from tests.support import scripted
from tests.support.driving import assert_idle, computed, finish, greedy, run
from tests.support.runtimes import RUNTIMES
from tests.support.scripted import PIECES, ScriptedRuntime

TRUNK = list(range(100, 140))
# Cues of 2 tokens, then answers that share their starts, or begin one another.
PATHS = [
    Path([cue, 11, *answer], 2, False)
    for cue in range(20, 26)
    for answer in ([30], [30, 31], [30, 32, 33], [30, 32, 34, 35], [36, 37])
]


def planted(paths, *trunks):
    forest = Forest()
    for trunk in trunks or [TRUNK]:
        forest.plant(trunk, paths)
    return forest


def brute_force(runtime, trunk, path):
    tokens = trunk + path.tokens
    rows = runtime.forward([Chunk(0, 0, tokens[:-1], len(path.tokens) - path.first_scored)])
    rows = [log_probabilities(np.asarray(row)) for row in rows]
    runtime.truncate(0, 0)
    scored = tokens[-len(rows) :]
    return sum(float(row[token]) for row, token in zip(rows, scored, strict=True))


@pytest.mark.parametrize("kind", RUNTIMES)
def test_every_runtime_scores_a_tree_as_it_does_each_path(kind, tmp_path):
    runtime, forest = RUNTIMES[kind](tmp_path), planted(PATHS)
    expected = [brute_force(runtime, TRUNK, path) for path in PATHS]
    [outcome] = run(scripted.engine(runtime, 64), Score(forest.stretches))
    assert forest.totals(outcome.logprobs) == pytest.approx(expected, abs=0.05)
    assert np.std(expected[1::5]) > 0.1


def test_each_shared_token_is_read_once_and_only_the_trunk_stays_cached():
    runtime, forest = ScriptedRuntime(max_running=16), planted(PATHS)
    engine = scripted.engine(runtime)
    [first] = run(engine, Score(forest.stretches))
    assert computed(runtime) == first.usage.prompt_tokens == forest.tokens == len(TRUNK) + 6 * 6
    assert first.usage.passes == len(runtime.passes) <= 5
    assert runtime.used == len(TRUNK)
    [second] = run(engine, Score(planted(PATHS, [*TRUNK[:30], 1, 2, 3]).stretches))
    assert second.usage.cached_tokens == 30


def test_a_last_token_that_may_run_on_counts_all_that_start_like_it():
    runtime, space = ScriptedRuntime(), PIECES.index(b" ")
    like_it = [space, PIECES.index(b" two"), PIECES.index(b" three")]
    each = [brute_force(runtime, TRUNK, Path([5, token], 0, False)) for token in like_it]
    forest = planted([Path([5, space], 0, True), Path([5, space], 0, False)])
    [outcome] = run(scripted.engine(runtime), Score(forest.stretches))
    assert forest.totals(outcome.logprobs) == pytest.approx([np.logaddexp.reduce(each), each[0]])


def test_a_stream_gets_a_token_in_every_pass_of_a_wide_tree():
    runtime = ScriptedRuntime()
    engine = scripted.engine(runtime)
    wide = planted([Path([first, 9, 9], 0, False) for first in range(200)])
    engine.add(0, Score(wide.stretches), 0.0)
    events = engine.step() + engine.step()
    engine.add(1, greedy([1, 2], max_tokens=10), 0.0)
    # A greedy prompt's last token has a pass of its own.
    events += [event for _ in range(11) for event in engine.step()]
    assert [event.job for event in events if event.done] == [1]
    assert len(finish(engine, events)[0].logprobs) == 600


@settings(max_examples=60)
@given(
    answers=st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=6), min_size=1, max_size=40),
    capacity=st.integers(48, 120),
    max_running=st.integers(1, 8),
    rewinds=st.booleans(),
    cancel_after=st.integers(0, 12),
)
def test_waves_evictions_and_neighbours_change_nothing(
    answers, capacity, max_running, rewinds, cancel_after
):
    paths, trunks = [Path(tokens, 0, False) for tokens in answers], [TRUNK, TRUNK[:20][::-1]]
    runtime = ScriptedRuntime(capacity, max_running, rewinds=rewinds)
    expected = [brute_force(runtime, trunk, path) for trunk in trunks for path in paths]
    engine, forest = scripted.engine(runtime, 48), planted(paths, *trunks)
    for job, request in enumerate([Score(forest.stretches)] * 2 + [greedy([7] * 20, 20)]):
        engine.add(job, request, 0.0)
    events = [event for _ in range(cancel_after) if engine.busy for event in engine.step()]
    outcomes = finish(engine, events + engine.cancel(0))
    assert forest.totals(outcomes[1].logprobs) == pytest.approx(expected)
    assert outcomes[0].usage.prompt_tokens <= outcomes[1].usage.prompt_tokens == forest.tokens
    assert outcomes[2].error is None
    assert_idle(engine, runtime)

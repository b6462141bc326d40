"""What leaves a full cache first."""

import pytest

from tests.support import scripted
from tests.support.chats import OPENING, THINK, text, turn
from tests.support.driving import greedy, run
from tests.support.scripted import CACHE_KINDS, ScriptedRuntime


def make(**options):
    return scripted.engine(ScriptedRuntime(batch_tokens=512, **options), 1024)


def reused(engine, prompt, max_tokens=1):
    return run(engine, greedy(prompt, max_tokens))[0].usage.cached_tokens


@pytest.mark.parametrize("kind", [CACHE_KINDS[0], CACHE_KINDS[-1]], ids=["full", "hybrid"])
@pytest.mark.parametrize("short_of", [{"capacity": 1200}, {"max_running": 1}], ids=str)
def test_an_agents_side_requests_do_not_push_its_main_prompt_out(kind, short_of):
    engine, chat = make(**kind, **short_of), turn(0, 700)
    for seed in range(1, 6):
        known, chat = len(chat), chat + turn(seed, 20)
        # Its thoughts are dropped from the next turn, so they stay behind in the cache.
        assert reused(engine, chat + OPENING + THINK, 40) >= (known - 2) * (seed > 1)
        for side in range(12):
            reused(engine, turn(100 * seed + side, 80) + OPENING)


def test_a_prompt_that_is_used_often_outlasts_a_newer_one_that_is_not():
    engine = make(capacity=1000)
    often, once, last = (text(seed, 400) for seed in range(3))
    for prompt in (often, often, often, once, last):
        reused(engine, prompt)
    assert [reused(engine, prompt) for prompt in (often, once)] == [399, 0]


def test_a_long_prompt_that_nobody_comes_back_to_leaves_in_the_end():
    engine = make(capacity=1000)
    reused(engine, text(0, 750))
    counts = [reused(engine, text(1 + step % 2, 200)) for step in range(16)]
    assert counts[-2:] == [199, 199]


def test_what_another_slot_holds_too_counts_for_nothing():
    engine = make(capacity=800)
    for prompt in (text(0, 100), text(1, 600) + text(2, 30), text(1, 600) + text(3, 30)):
        reused(engine, prompt)
    reused(engine, text(4, 60))
    assert reused(engine, text(0, 100)) == 99

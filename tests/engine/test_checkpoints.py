"""Where checkpoints are taken and which are kept. The scripted hybrid checks each one."""

from array import array

import pytest

from backends.base import Ask, Sampling, Score, Stretch
from backends.engine.checkpoints import MOST_IN_A_SLOT
from backends.engine.marks import find_marks
from backends.engine.runtime import CacheFullError, Resumes
from backends.errors import BackendError
from tests.support import scripted
from tests.support.chats import OPENING, START, SYSTEM, THINK, text, turn
from tests.support.driving import assert_idle, computed, finish, greedy, run
from tests.support.scripted import END, STATE_BYTES, ScriptedRuntime


def hybrid(checkpoints=100, kind=ScriptedRuntime, capacity=16384, **options):
    runtime = kind(capacity, rewinds=False, checkpoint_bytes=checkpoints * STATE_BYTES, **options)
    return scripted.engine(runtime, capacity), runtime


def reused(engine, prompt, **options):
    """After checking the reply against that of a model with nothing cached."""
    request = greedy(prompt, 3, **options)
    [outcome] = run(engine, request)
    [alone] = run(scripted.engine(ScriptedRuntime(16384, batch_tokens=4096), 16384), request)
    assert outcome.scores == alone.scores
    return outcome.usage.cached_tokens


def test_a_place_where_two_prompts_parted_serves_the_third():
    engine, _ = hybrid()
    counts = [reused(engine, text(0, 100) + text(seed, 100)) for seed in (1, 2, 3)]
    assert counts == [0, 0, 100]


def test_a_repeat_without_control_tokens_reads_only_its_last_token():
    engine, _ = hybrid()
    assert [reused(engine, text(0, 100), sampling=Sampling(seed=1)) for _ in range(2)] == [0, 99]


def test_a_system_prompt_inside_the_first_turn_is_reused():
    engine, _ = hybrid()
    chats = [[*OPENING, *text(0, 600), *text(seed, 20), END, *OPENING] for seed in (1, 2)]
    assert [reused(engine, chat) for chat in chats][1] >= 0.9 * len(chats[1])


def test_an_edited_question_is_read_from_the_end_of_the_reply_before_it():
    engine, _ = hybrid()
    [first] = run(engine, greedy(chat := turn(0, 30) + OPENING, 40))
    chat += [scripted.PIECES.index(score.piece) for score in first.scores[0]][:-1]
    counts = [reused(engine, [*chat, END, *turn(seed, 30), *OPENING]) for seed in (1, 2)]
    assert counts == [len(chat)] * 2


def test_a_long_history_takes_few_checkpoints_with_no_wide_gap():
    prompt = array("i", [token for seed in range(1000) for token in turn(seed, 30)])
    marks = sorted(find_marks(prompt, len(prompt) - 1, [START, END]))
    assert len(marks) <= 17
    assert max(b - a for a, b in zip([0, *marks], marks, strict=False)) < len(prompt) / 8


@pytest.mark.parametrize("checkpoints", [4, 1000])
def test_a_long_chat_keeps_to_the_budget_and_keeps_its_system_prompt(checkpoints):
    engine, _ = hybrid(checkpoints, batch_tokens=512)
    chat, held = turn(0, 2000), engine.scheduler.cache.checkpoints
    for seed in range(1, 45):
        known, chat = len(chat), chat + turn(seed, 15) + turn(100 + seed, 15)
        [outcome] = run(engine, greedy(chat + OPENING + THINK, 1))
        assert seed == 1 or outcome.usage.cached_tokens >= known - 2
        assert held.size_bytes <= checkpoints * STATE_BYTES
        assert all(len(held.of(slot)) <= MOST_IN_A_SLOT for slot in engine.scheduler.cache.parked)
    assert reused(engine, turn(0, 2000) + turn(99, 20) + OPENING) >= 0.9 * 2030


def test_short_requests_do_not_take_the_checkpoints_of_a_long_prompt():
    engine, _ = hybrid(4)
    reused(engine, chat := SYSTEM + turn(1, 20) + OPENING)
    for seed in range(2, 8):
        reused(engine, turn(seed, 30) + OPENING)
    assert reused(engine, chat) >= 0.9 * len(chat)


def test_a_budget_of_nothing_takes_no_checkpoint():
    engine, runtime = hybrid(0)
    runtime.checkpoint = None
    assert [reused(engine, SYSTEM + OPENING) for _ in range(2)] == [0, 0]


def test_a_checkpoint_that_finds_no_room_is_a_miss():
    class Cramped(ScriptedRuntime):
        def resume(self, source, target, length, checkpoint):
            raise CacheFullError

    engine, runtime = hybrid(kind=Cramped)
    assert [reused(engine, SYSTEM + OPENING) for _ in range(2)] == [0, 0]
    assert_idle(engine, runtime)


@pytest.mark.parametrize("error", [MemoryError, BackendError("no")])
def test_a_checkpoint_that_cannot_be_taken_is_a_miss(error):
    class Failing(ScriptedRuntime):
        def checkpoint(self, slot):
            raise error

    engine, runtime = hybrid(kind=Failing)
    assert [reused(engine, SYSTEM + OPENING) for _ in range(2)] == [0, 0]
    assert_idle(engine, runtime)


def test_samples_beyond_the_places_start_from_a_checkpoint():
    engine, runtime = hybrid(max_running=2)
    run(engine, greedy(prompt := SYSTEM + OPENING, 4, n=8, sampling=Sampling()))
    assert computed(runtime) < len(prompt) + 8 * 10


def test_a_sequence_that_gave_up_its_place_goes_on_where_it_was():
    engine, runtime = hybrid(max_running=1)
    engine.add(0, greedy(SYSTEM, 30, background=True), 0.0)
    events = [event for _ in range(20) for event in engine.step()]
    engine.add(1, greedy([1, 2], 5), 0.0)
    assert list(finish(engine, events)) == [1, 0]
    assert computed(runtime) == len(SYSTEM) + 29 + 6


def test_decisions_about_two_texts_read_their_questions_once():
    engine, _ = hybrid()
    trunks = [SYSTEM + turn(seed, 20) + OPENING for seed in (1, 2)]
    answers = [Stretch(0, [first, 2], [Ask(0, 2)]) for first in (1, 3)]
    trees = [Score([Stretch(-1, trunk, []), *answers]) for trunk in trunks]
    counts = [run(engine, tree)[0].usage.cached_tokens for tree in trees]
    assert counts == [0, len(SYSTEM) - 2]


def test_a_plug_in_without_the_optional_methods_resumes_where_it_says_that_it_can():
    class Plain:
        def __init__(self, inner):
            for name in ("slots", "capacity", "max_running", "batch_tokens", "batch_rows"):
                setattr(self, name, getattr(inner, name))
            self.forward, self.draw, self.rewinds = inner.forward, inner.draw, False
            self.fork, self.truncate = inner.fork, inner.truncate

        def can_resume(self, slot, length):
            return length % 10 == 0

    runtime = Plain(ScriptedRuntime())
    assert not isinstance(runtime, Resumes)
    engine = scripted.engine(runtime)
    prompts = [[*text(0, length), 1, 2] for length in (60, 45, 50)]
    assert [reused(engine, prompt) for prompt in prompts] == [0, 0, 50]

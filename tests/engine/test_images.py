"""Images under the scripted runtime, which checks each tile's place and each cut of its cache."""

import os
import queue
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.base import Ask, Image, Sampling, Score, Stretch
from backends.engine import sight, spans
from backends.engine.encoding import Encoding
from backends.errors import BackendError, RequestError
from backends.process import wire
from backends.process.preparation import Preparer
from tests.support import scripted
from tests.support.driving import Eager, assert_idle, finish, greedy, run
from tests.support.scripted import CACHE_KINDS, ScriptedRuntime, ScriptedTower
from tests.support.sight import asking, plain, tokens_of
from tests.support.tiers import Tiered, saved_files, source, text

RED, BLUE, WIDE = plain("red"), plain("blue"), plain("lime", 256)


def seeing(tower=None, context=512, **options):
    runtime = ScriptedRuntime(**options)
    runtime.tower = tower or ScriptedTower()
    return scripted.engine(runtime, context)


class Slow(ScriptedTower):
    """Each tile takes several turns."""

    def encode(self, picture, detail, pause):
        for tile in super().encode(picture, detail, pause):
            for _ in range(5):
                pause()
            yield tile


@pytest.fixture
def short_turns(monkeypatch):
    """Every pause ends the turn, and no image is passed over because its thread is late."""
    original, is_ready = Encoding.advance, Encoding.is_ready

    def one_pause(encoding, seconds):
        original(encoding, 0)
        threading.Event().wait(seconds)

    monkeypatch.setattr(sight, "TURN_SECONDS", 0.001)
    monkeypatch.setattr(Encoding, "advance", one_pause)
    monkeypatch.setattr(Encoding, "is_ready", lambda encoding, patience: is_ready(encoding, 60))


def test_images_are_read_in_their_places_and_counted():
    engine = seeing()
    request = asking(engine, b"[echo]", BLUE, WIDE, RED, b"<|im_start|>assistant\n", max_tokens=40)
    [outcome] = run(engine, replace(request, ignore_eos=False))
    assert outcome.texts[0] == "#0000ff #00ff00 #ff0000"
    assert outcome.usage.prompt_tokens == 6 + 3 * 11 + 6 * 8 + 22


def test_detail_and_content_each_give_other_tokens():
    engine = seeing()
    stand_ins = [tokens_of(engine, each) for each in (RED, BLUE, replace(RED, detail="low"))]
    assert len({token for each in stand_ins for token in each if token < 0}) == 3 * 8
    assert stand_ins[0] == tokens_of(seeing(), plain("red"))


def test_a_tile_does_not_pass_for_the_start_of_a_longer_one():
    """A saved prompt outlives a change of `batch_tokens`, by which Gemma 4's tile is sized."""
    short, long = (set(tokens_of(seeing(ScriptedTower(count)), RED)) for count in (8, 12))
    assert min(short & long) >= 0


def test_questions_about_one_image_encode_and_read_it_once():
    engine = seeing()
    outcomes = run(engine, *(asking(engine, WIDE, b"why %d?" % n, n=2) for n in range(5)))
    assert engine.runtime.tower.encoded == [0x00FF00]
    assert [each.usage.cached_tokens >= 43 for each in outcomes] == [False] + [True] * 4


def test_an_image_is_encoded_once_for_a_scope_wherever_it_stands():
    engine = seeing()
    run(engine, asking(engine, b"a", RED, b"?"), asking(engine, b"b", RED, RED, b"?"))
    run(engine, asking(engine, b"c", RED, b"?"))
    assert len(engine.runtime.tower.encoded) == 1
    run(engine, asking(engine, b"a", RED, b"?", scope="another key"))
    assert len(engine.runtime.tower.encoded) == 2


def test_a_cached_prompt_needs_no_embeddings(monkeypatch):
    monkeypatch.setattr(sight, "KEPT_EMBEDDING_BYTES", 1)
    engine = seeing()
    for parts in ([RED, b"one"], [RED, b"two"], [b"moved", RED, b"one"]):
        assert not run(engine, asking(engine, *parts))[0].error
    assert len(engine.runtime.tower.encoded) == 2


def test_images_whose_first_ids_collide_share_nothing(monkeypatch):
    ids = spans._ids
    monkeypatch.setattr(spans, "_ids", lambda *each: b"\xff" * 12 + ids(*each)[12:])
    engine, alone = seeing(), seeing()
    run(engine, asking(engine, RED, b"?"))
    [after], [fresh] = (run(each, asking(each, BLUE, RED, b"?")) for each in (engine, alone))
    assert (after.texts, after.usage.cached_tokens) == (fresh.texts, len("<img>"))


def test_a_remembered_reply_is_not_given_for_another_image():
    engine = seeing()
    replies = [
        run(engine, asking(engine, scripted.DRIFT.encode(), each, b"?", remember_draws=True))[0]
        for each in (RED, BLUE, plain("red"))
    ]
    assert replies[0].texts == replies[2].texts != replies[1].texts


def test_penalties_count_no_image_tokens():
    engine = seeing()
    sampling = Sampling(temperature=0, repetition_penalty=5)
    assert len(run(engine, asking(engine, RED, b"?", sampling=sampling))[0].scores[0]) == 8


def test_lookup_drafts_no_image_tokens():
    engine = seeing()
    engine.speculator.most, engine.speculator.looks_up, engine.speculator._pricing = (
        6,
        True,
        Eager(),
    )
    prompt = scripted.say("look <img> there").encode(), b"look ", RED, b"<|im_start|>assistant\n"
    [outcome] = run(engine, asking(engine, *prompt, max_tokens=30, ignore_eos=False))
    assert outcome.texts[0] == "look <img> there"
    assert engine.speculator.kept


def test_a_decision_reads_its_image_once():
    def logprobs(engine, image):
        asks = [Ask(0, 65)]
        root = Stretch(-1, tokens_of(engine, b"a", image)[: -len("</img>")], [])
        stretches = [root, Stretch(0, [66], asks), Stretch(0, [67], asks)]
        return run(engine, Score(stretches, images=[image]))[0].logprobs

    engine = seeing(ScriptedTower(is_causal=False))
    assert logprobs(engine, RED) != logprobs(engine, BLUE) == logprobs(seeing(), BLUE)
    assert sum(bool(chunk.tiles) for chunks in engine.runtime.passes for chunk in chunks) == 2


def test_what_cannot_be_read_is_refused():
    engine = seeing()
    whole = asking(engine, RED, b"?")
    cut = replace(whole, prompts=[whole.prompts[0][7:]])
    ending = replace(whole, prompts=[whole.prompts[0][:13]])
    outcomes = run(engine, cut, replace(whole, images=[BLUE]), ending, whole)
    assert [bool(each.error) for each in outcomes] == [True, True, True, False]
    assert "takes no images" in run(scripted.engine(ScriptedRuntime()), whole)[0].error
    with pytest.raises(RequestError, match="`batch_tokens` to be at least 80"):
        tokens_of(seeing(ScriptedTower(80, is_causal=False)), RED)


@pytest.mark.parametrize("error", [BackendError("it fell over"), MemoryError("it fell over")])
def test_a_tower_that_fails_ends_only_the_requests_that_need_it(error):
    class Failing(ScriptedTower):
        def encode(self, picture, detail, pause):
            if picture.width > 64:
                raise error
            return super().encode(picture, detail, pause)

    engine = seeing(Failing())
    bad, good = run(engine, asking(engine, WIDE, b"?", n=2), asking(engine, RED, b"?"))
    assert "it fell over" in bad.error
    assert not good.error
    assert_idle(engine, engine.runtime)


def test_a_stream_and_another_owners_image_go_on_while_one_is_encoded(short_turns):
    engine = seeing(Slow())
    engine.add(0, asking(engine, WIDE, b"?", max_tokens=1, owner="a"), 0.0)
    engine.add(1, asking(engine, BLUE, b"?", max_tokens=1, owner="b"), 0.0)
    engine.add(2, greedy(b"text", 5, owner="c"), 0.0)
    assert list(finish(engine)) == [2, 1, 0]


def test_a_batchs_image_gives_way_to_a_live_reply(short_turns, monkeypatch):
    monkeypatch.setattr(sight, "_BACKGROUND_PARTS", 10**9)
    engine = seeing(Slow())
    engine.add(0, asking(engine, RED, b"?", max_tokens=1, background=True), 0.0)
    engine.add(1, greedy(b"text", 100), 0.0)
    assert list(finish(engine)) == [1, 0]


def test_owners_with_many_images_keep_no_other_waiting_for_all_of_them(short_turns, monkeypatch):
    monkeypatch.setattr(sight, "_MOST_AT_ONCE", 1)
    engine = seeing()
    engine.add(0, asking(engine, RED, WIDE, plain("black"), b"?", owner="a"), 0.0)
    engine.add(1, asking(engine, BLUE, b"?", owner="b"), 0.0)
    finish(engine)
    assert engine.runtime.tower.encoded == [0xFF0000, 0x0000FF, 0x00FF00, 0]


def test_batches_take_no_place_from_a_live_image(short_turns, monkeypatch):
    monkeypatch.setattr(sight, "_MOST_AT_ONCE", 1)
    engine = seeing(Slow())
    engine.add(0, asking(engine, WIDE, b"?", max_tokens=1, owner="a", background=True), 0.0)
    while not engine.sight._tasks:
        engine.step()
    engine.add(1, asking(engine, BLUE, b"?", max_tokens=1, owner="b"), 0.0)
    while not engine.step():
        pass
    assert [key[1] for key in engine.sight._kept] == [BLUE]
    finish(engine)


def test_a_cancel_stops_the_encoding(short_turns):
    engine, before = seeing(Slow()), set(threading.enumerate())
    engine.add(0, asking(engine, WIDE, b"?"), 0.0)
    while not any(task.encoding.is_inside_a_tile for task in engine.sight._tasks.values()):
        engine.step()
    threads = set(threading.enumerate()) - before
    assert engine.cancel(0)
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()
    assert not run(engine, asking(engine, WIDE, b"?"))[0].error
    assert engine.runtime.tower.encoded == [0x00FF00] * 2


@pytest.mark.parametrize("anchor", [0, 9, 30])
def test_a_context_slides_past_whole_tiles(anchor):
    engine = seeing(context=96)
    engine.runtime.can_shift = True
    [outcome] = run(engine, asking(engine, WIDE, RED, b"?", anchor=anchor, max_tokens=120))
    assert (outcome.error, len(outcome.scores[0])) == (None, 120)
    assert outcome.usage.dropped_tokens


PARTS = st.lists(st.sampled_from([RED, BLUE, WIDE, b"a" * 20, b"b"]), min_size=1, max_size=3)


@pytest.mark.heavy
@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(PARTS, st.integers(0, 12), st.booleans()), min_size=2, max_size=7),
    st.sampled_from(CACHE_KINDS),
    st.booleans(),
    st.sampled_from([8, 13, 64]),
)
def test_crowding_changes_no_reply(requests, kind, is_causal, batch_tokens):
    """With preemption, background work, and a request that is cancelled at any step."""
    options = {"capacity": 160, "max_running": 3, "batch_tokens": batch_tokens} | kind
    engine, expected, events = seeing(ScriptedTower(8, is_causal), 160, **options), {}, []
    for job, (parts, steps, background) in enumerate(requests):
        request = asking(engine, *parts, b"?", n=2, background=background, owner=str(job % 2))
        expected[job] = run(seeing(), request)[0].texts
        engine.add(job, request, 0.0)
        for _ in range(steps):
            events += engine.step()
        events += engine.cancel(0)
    outcomes = finish(engine, events)
    assert all(outcomes[job].texts == expected[job] for job in expected if job)
    assert_idle(engine, engine.runtime)


def tiered_and_seeing(folder):
    runtime = ScriptedRuntime(2048, batch_tokens=512)
    runtime.tower = ScriptedTower(tokens=100)
    return Tiered(folder, runtime)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: os.truncate(file, 100)])
def test_a_restore_that_would_end_inside_a_tile_ends_before_it(tmp_path, damage):
    """The tiles lie from 205 to 605, and a saved piece has 256 tokens."""
    first, parts = tiered_and_seeing(tmp_path), (text(0, 200), WIDE, b"?")
    [expected] = run(first.engine, asking(first.engine, *parts))
    first.close()
    again = tiered_and_seeing(tmp_path)
    [outcome] = run(again.engine, asking(again.engine, *parts))
    assert (source(outcome), again.runtime.tower.encoded) == (("disk", 611), [])
    again.close()
    damage(min(saved_files(tmp_path), key=lambda file: file.stat().st_size))
    last = tiered_and_seeing(tmp_path)
    [outcome] = run(last.engine, asking(last.engine, *parts))
    assert (source(outcome), outcome.texts) == (("disk", 505), expected.texts)


def test_a_worker_lays_out_an_image_that_it_has_not_seen_and_compiles_the_grammar():
    engine, ready = seeing(), queue.SimpleQueue()
    request = asking(seeing(), RED, b"?", grammar='start: "yes"')
    preparer = Preparer(engine.tokenizer, ready.put, engine.sight)
    assert preparer.take(wire.Submit(0, request))
    prepared = ready.get(timeout=60).request
    assert engine.sight.knows("", [RED])
    assert run(engine, prepared)[0].texts[0] == "yes"
    preparer.take(wire.Submit(1, replace(request, images=[Image.of(RED.data[:40])])))
    assert ready.get(timeout=60).fault == "request"

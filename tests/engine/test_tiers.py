"""The tiers under the scripted runtime, whose reply changes if one cached token is wrong."""

import errno
import os
import shutil
import threading
import time

import pytest

from backends.base import Adapter
from backends.engine.tiers import files
from backends.engine.tiers.folder import Folder
from backends.errors import BackendError
from backends.process import wire
from backends.process.controls import Controls
from tests.support.driving import assert_idle, computed, finish, greedy, run
from tests.support.scripted import ScriptedRuntime
from tests.support.tiers import CAPACITY, Tiered, saved_files, source, text

PROMPT = text(0)
MISS, ALL = ("live", 0), len(PROMPT) - 1


@pytest.fixture(scope="module")
def reply():
    return Tiered(memory=0).ask(PROMPT).texts


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def filled(folder):
    Tiered(folder).ask(PROMPT)
    return folder


def test_a_prompt_goes_to_memory_and_then_to_disk(folder, reply):
    tiered = Tiered(folder, memory=40_000)
    tiered.ask(PROMPT)
    tiered.empty_live_cache()
    assert source(tiered.ask(PROMPT)) == ("memory", ALL)
    for seed in (1, 2, 3, 4, 5) * 6:
        tiered.ask(text(seed))
    tiered.empty_live_cache()
    assert tiered.tiers.store.memory_bytes <= 40_000
    outcome = tiered.ask(PROMPT)
    assert (source(outcome), outcome.texts) == (("disk", ALL), reply)
    assert_idle(tiered.engine, tiered.runtime)


def test_a_prompt_that_is_evicted_at_once_is_saved_first():
    tiered = Tiered()
    run(tiered.engine, greedy(text(0, 300)))
    tiered.empty_live_cache()
    assert source(tiered.ask(text(0, 300))) == ("memory", 299)


def test_closing_saves_what_there_was_no_pause_for(folder):
    tiered = Tiered(folder)
    run(tiered.engine, greedy(PROMPT))
    tiered.close()
    assert source(Tiered(folder).ask(PROMPT)) == ("disk", ALL)


def test_a_prompt_is_saved_while_its_reply_is_written(folder):
    tiered = Tiered(folder)
    tiered.engine.add(0, greedy(PROMPT, 400), 0.0)
    for _ in range(10):
        tiered.engine.step()
    tiered.tiers.store.disk.close()
    assert source(Tiered(folder).ask(PROMPT)) == ("disk", 512)


def test_a_turn_writes_only_the_end_of_its_conversation(filled):
    before = {path: path.stat().st_ino for path in saved_files(filled)}
    answer = [each.token for each in Tiered().ask(PROMPT).scores[0]]
    Tiered(filled).ask(PROMPT + answer + text(1, 50))
    after = {path: path.stat().st_ino for path in saved_files(filled)}
    assert len(before) == len(after) == 3
    assert len(before.items() & after.items()) == 2


def test_a_prompt_that_parts_inside_a_piece_gets_all_that_it_shares(filled):
    prompt = PROMPT[:400] + text(1, 100)
    outcome = Tiered(filled).ask(prompt)
    assert (source(outcome), outcome.texts) == (("disk", 400), Tiered().ask(prompt).texts)


def test_short_prompts_are_not_saved(folder):
    tiered = Tiered(folder)
    tiered.ask(text(0, 100))
    assert not saved_files(folder)
    assert not tiered.tiers.store.memory_bytes


def test_only_the_owner_can_read_it(filled):
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in (filled, *filled.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_scopes_stay_apart_and_a_shared_one_is_filed_under_who_wrote_it(folder):
    first = Tiered(folder)
    first.ask(PROMPT, owner="ann", scope="ann")
    first.empty_live_cache()
    assert source(first.ask(PROMPT, owner="bob", scope="bob")) == MISS
    assert source(Tiered(folder).ask(PROMPT, owner="cy", scope="")) == MISS
    assert source(Tiered(folder).ask(PROMPT, owner="dee", scope="")) == ("disk", ALL)
    assert source(Tiered(folder).ask(PROMPT, owner="ann", scope="ann")) == ("disk", ALL)
    assert Folder(folder).owners() == {"ann", "bob", "cy"}


def test_a_revoked_key_gets_nothing_more_written(folder):
    tiered = Tiered(folder)
    tiered.ask(PROMPT, owner="ann", scope="ann")
    tiered.ask(PROMPT, owner="bob", scope="bob")
    Folder(folder).revoke("ann")
    tiered.ask(text(1), owner="ann", scope="ann")
    tiered.close()
    assert {each.owner for each in Folder(folder).files()} == {"bob"}


def test_other_weights_or_another_cache_format_find_nothing(filled):
    assert source(Tiered(filled, weights="others").ask(PROMPT)) == MISS
    runtime = ScriptedRuntime(CAPACITY)
    runtime.cache_format = "newer"
    assert source(Tiered(filled, runtime).ask(PROMPT)) == MISS


def test_an_adapter_is_known_by_its_file_and_scale_and_not_by_its_key(filled, tmp_path):
    def ask(key, scale=1.0):
        tiered, adapter = Tiered(filled), Adapter(key, str(tmp_path), "lora.gguf", scale)
        Controls([tiered.engine], tiered.tiers).obey(wire.Submit(0, adapter), 0.0)
        return source(tiered.ask(PROMPT, adapter=adapter))

    (tmp_path / "lora.gguf").write_bytes(b"one")
    assert [ask("a"), ask("b"), ask("c", 0.5)] == [MISS, ("disk", ALL), MISS]
    (tmp_path / "lora.gguf").write_bytes(b"other")
    assert ask("d") == MISS


def _flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "empty": lambda path, other: path.write_bytes(b""),
    "torn": lambda path, other: os.truncate(path, path.stat().st_size - 100),
    "zeros": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "a bit of its data": lambda path, other: _flip(path, -4),
    "a bit of its tokens": lambda path, other: _flip(path, 200),
    "another piece": lambda path, other: shutil.copy(other, path),
    "gone": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_from_there_on_and_is_replaced(filled, reply, damage, is_running):
    by_start = {files.describe(path)[0].start: path for path in saved_files(filled)}
    tiered = Tiered(filled) if is_running else None
    DAMAGE[damage](by_start[256], by_start[0])
    outcome = (tiered or Tiered(filled)).ask(PROMPT)
    assert (source(outcome), outcome.texts) == (("disk", 256), reply)
    assert source(Tiered(filled).ask(PROMPT)) == ("disk", ALL)


def test_a_piece_that_the_runtime_refuses_is_a_miss(filled, reply):
    def refuse(*_):
        raise BackendError("no")

    tiered = Tiered(filled)
    tiered.runtime.restore_tokens = refuse
    outcome = tiered.ask(PROMPT)
    assert (source(outcome), outcome.texts) == (MISS, reply)
    assert_idle(tiered.engine, tiered.runtime)


def test_a_full_disk_is_said_once_and_leaves_the_memory_tier(folder, reply, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "utime", fail)
    tiered = Tiered(folder)
    tiered.ask(PROMPT)
    tiered.empty_live_cache()
    outcome = tiered.ask(PROMPT)
    assert (source(outcome), outcome.texts) == (("memory", ALL), reply)
    assert not list(Folder(folder).files())
    assert caplog.text.count("No space left on device") == 1


def test_a_folder_that_cannot_be_made_is_a_miss(folder, reply):
    folder.write_text("in the way")
    assert Tiered(folder).ask(PROMPT).texts == reply


def test_it_leaves_the_floor_of_free_space(folder, caplog):
    Tiered(folder, min_free=2**60).ask(PROMPT)
    assert not saved_files(folder)
    assert "disk_cache_min_free" in caplog.text


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_side_requests_do_not_push_the_main_prompt_out(folder, tier):
    def start():
        return Tiered(None, memory=20_000) if tier == "memory" else Tiered(folder, size=20_000)

    tiered = start()
    for _ in range(3):
        tiered.ask(PROMPT)
    for seed in range(1, 30):
        tiered = start() if tier == "disk" else tiered
        tiered.ask(text(seed, 300))
        assert sum(each.size for each in Folder(folder).files()) <= 20_000
    tiered = start() if tier == "disk" else tiered
    tiered.empty_live_cache()
    assert source(tiered.ask(PROMPT)) == (tier, ALL)
    assert source(tiered.ask(text(1, 300))) == MISS


def test_prompts_that_never_come_back_stop_being_written(folder, monkeypatch):
    written, write = [], files.write
    monkeypatch.setattr(files, "write", lambda *each: (written.append(len(each[2])), write(*each)))
    tiered = Tiered(folder, size=20_000)
    for seed in range(40):
        tiered.ask(text(seed))
    # Twice the tier's size, to within a piece, and what it earns while the test runs.
    assert 38_900 < sum(written) < 42_000
    tiered.ask(text(39))
    assert source(Tiered(folder).ask(text(39))) == ("disk", ALL)


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_full_disk_takes_the_whole_of_a_longer_prompt(folder, is_slow):
    """Its start is first offered when less of it has been read than of those on the disk."""
    for seed in range(1, 9):
        Tiered(folder, size=20_000).ask(text(seed))
    tiered, may_write, prompt = Tiered(folder, size=20_000), threading.Event(), text(0, 900)
    tiered.tiers.store.disk._writer.submit(may_write.wait, 60 if is_slow else 0)
    tiered.engine.add(0, greedy(prompt, 4), 0.0)
    while not any(event.done for event in tiered.engine.step()):
        if not is_slow:
            tiered.idle()
    while tiered.tiers.while_idle() == 0:
        pass
    may_write.set()
    tiered.close()
    assert source(Tiered(folder).ask(prompt)) == ("disk", 899)


def test_saving_waits_for_a_disk_that_is_behind_and_skips_nothing(folder, monkeypatch):
    monkeypatch.setattr("backends.engine.tiers.store._MOST_WAITING_BYTES", 1000)
    tiered, may_write = Tiered(folder), threading.Event()
    tiered.tiers.store.disk._writer.submit(may_write.wait, 60)
    run(tiered.engine, greedy(text(0, 500), 1))
    run(tiered.engine, greedy(text(1, 20), 5))
    may_write.set()
    tiered.close()
    assert source(Tiered(folder).ask(text(0, 500))) == ("disk", 499)


def test_a_prompt_does_not_take_on_the_age_of_the_last_one_in_its_slot(folder):
    tiered = Tiered(folder)
    run(tiered.engine, greedy(PROMPT, 4, n=2))
    tiered.idle()
    began, old = time.time(), set(saved_files(folder))
    tiered.ask(text(1, 700))
    new = [each for each in Folder(folder).files() if each.path not in old]
    assert [each.used_at > began - 1e-4 for each in new] == [True] * 3


def test_no_piece_is_written_without_the_one_before_it(folder):
    tiered = Tiered(folder, size=20_000)
    for seed in range(40):
        tiered.ask(text(seed, 520 + 37 * seed % 400))
        pieces = {path.stem: files.describe(path)[0] for path in saved_files(folder)}
        assert all(each.parent in pieces for each in pieces.values() if each.start)
    assert len(pieces) > 3


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_prompt_that_is_larger_than_a_tier_keeps_its_start_there(folder, tier):
    prompt = text(0, 1000)
    tiered = Tiered(None, memory=7_000) if tier == "memory" else Tiered(folder, size=7_000)
    tiered.ask(prompt)
    tiered = Tiered(folder) if tier == "disk" else tiered
    tiered.empty_live_cache()
    assert source(tiered.ask(prompt)) == (tier, 512)


def test_files_expire_by_their_last_use(filled):
    Tiered(filled).ask(text(1))
    for path in saved_files(filled):
        os.utime(path, (1, 1))
    tiered = Tiered(filled)
    tiered.ask(PROMPT)
    tiered.close()
    Folder(filled).remove_expired(1000)
    assert source(Tiered(filled).ask(PROMPT)) == ("disk", ALL)
    assert source(Tiered(filled).ask(text(1))) == MISS


def test_two_servers_share_a_folder_while_it_is_being_cleared(folder):
    replies, done = [], threading.Event()
    expected = [Tiered().ask(text(seed)).texts for seed in range(4)]

    def serve():
        for _ in range(4):
            tiered = Tiered(folder, memory=0, size=15_000)
            replies.append([tiered.ask(text(seed)).texts for seed in range(4)])

    def clear():
        while not done.wait(0.01):
            Folder(folder).remove(saved_files(folder)[::3])

    threads = [threading.Thread(target=each) for each in (clear, serve, serve)]
    for thread in threads:
        thread.start()
    for thread in threads[1:]:
        thread.join()
    done.set()
    assert replies == [expected] * 8


def test_an_idle_worker_finds_what_another_has_saved(folder):
    idle = Tiered(folder)
    Tiered(folder).ask(PROMPT)
    idle.tiers.store.disk._next_scan = 0
    idle.idle()
    # A scan that begins with the request comes too late for it.
    idle.tiers.store.disk.scan_if_due = lambda: None
    assert source(idle.ask(PROMPT)) == ("disk", ALL)


def test_others_are_stepped_while_the_disk_is_slow(filled, reply, may_read):
    engine = Tiered(filled).engine
    engine.add(0, greedy(PROMPT, 4), 0.0)
    engine.add(1, greedy(text(1, 10), 20), 0.0)
    events = []
    while not any(event.done for event in events):
        events += engine.step()
    assert [event.job for event in events if event.done] == [1]
    may_read.set()
    outcome = finish(engine, events)[0]
    assert (source(outcome), outcome.texts) == (("disk", ALL), reply)


def test_a_disk_that_hangs_is_a_miss(filled, reply, monkeypatch):
    monkeypatch.setattr("backends.engine.tiers.restoring._PATIENCE_SECONDS", 0)
    may_read, read = threading.Event(), files.read
    monkeypatch.setattr(files, "read", lambda path: (may_read.wait(60), read(path))[1])
    outcome = Tiered(filled).ask(PROMPT)
    may_read.set()
    assert (source(outcome), outcome.texts) == (MISS, reply)


def test_requests_that_arrive_together_restore_once_and_in_turn(filled, reply):
    Tiered(filled).ask(text(1))
    tiered = Tiered(filled)
    outcomes = run(tiered.engine, greedy(PROMPT, 4, n=3), greedy(text(1), 4), greedy(PROMPT, 4))
    assert [each.usage.cached_tokens for each in outcomes] == [ALL] * 3
    assert outcomes[2].texts == reply
    assert computed(tiered.runtime) < 30
    assert_idle(tiered.engine, tiered.runtime)


def test_a_request_can_be_cancelled_while_it_is_restored(filled):
    tiered = Tiered(filled)
    tiered.engine.add(0, greedy(PROMPT), 0.0)
    assert tiered.engine.step() == []
    assert tiered.engine.cancel(0)[0].done
    tiered.idle()
    assert_idle(tiered.engine, tiered.runtime)


@pytest.fixture
def may_read(monkeypatch):
    """The disk gives nothing until this is set."""
    event, read = threading.Event(), files.read
    monkeypatch.setattr(files, "read", lambda path: event.wait(60) and read(path))
    yield event
    event.set()


def test_tokens_that_a_restore_has_taken_from_a_sliding_reply_are_not_moved(
    filled, reply, may_read
):
    tiered = Tiered(filled)
    tiered.runtime.can_shift, engine = True, tiered.engine
    sliding = greedy(PROMPT[:400] + text(1, 620), 10, anchor=4)
    engine.add(0, sliding, 0.0)
    may_read.set()
    events = []
    while not any(each.is_writing for each in engine.scheduler.running):
        events += engine.step()
    # Or the parked start of the reply would show that its tokens are shared.
    tiered.empty_live_cache()
    may_read.clear()
    engine.add(1, greedy(PROMPT, 4), 0.0)
    while not any(event.done for event in events):
        events += engine.step()
    may_read.set()
    outcomes = finish(engine, events)
    assert outcomes[0].usage.dropped_tokens
    assert (source(outcomes[1]), outcomes[1].texts) == (("disk", ALL), reply)


def test_a_place_is_kept_for_an_owner_whose_prompt_is_being_restored(filled, reply, may_read):
    tiered = Tiered(filled, ScriptedRuntime(CAPACITY, max_running=2))
    engine = tiered.engine
    engine.add(0, greedy([1], 20, n=2, owner="ann"), 0.0)
    events = engine.step()
    engine.add(1, greedy(PROMPT, 4, owner="bob"), 0.0)
    events += [event for _ in range(10) for event in engine.step()]
    assert engine.load().preemptions == 1
    may_read.set()
    assert finish(engine, events)[1].texts == reply


@pytest.mark.heavy
@pytest.mark.parametrize("checkpoint_bytes", [None, 10**6])
def test_restores_give_way_in_a_full_cache(folder, checkpoint_bytes):
    def replies(folder, memory):
        runtime = ScriptedRuntime(1024, 8, 512, checkpoint_bytes is None, checkpoint_bytes)
        tiered = Tiered(folder, runtime, memory)
        outcomes = run(tiered.engine, *(greedy(text(seed % 3, 480), 60) for seed in range(6)))
        tiered.close()
        assert_idle(tiered.engine, runtime)
        return [(each.error, each.texts) for each in outcomes]

    assert replies(None, 0) == replies(folder, 10**8) == replies(folder, 0)


def test_a_prompt_is_read_again_when_that_is_quicker(filled, monkeypatch):
    monkeypatch.setattr("backends.engine.tiers.restoring._TELLING_BYTES", 0)
    Tiered(filled).ask(text(1))
    tiered = Tiered(filled)
    assert source(tiered.ask(PROMPT)) == ("disk", ALL)
    tiered.engine.scheduler.pace.seconds_per_token = 1e-15
    assert source(tiered.ask(text(1))) == MISS

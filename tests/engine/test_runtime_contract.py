"""What every Runtime promises the engine."""

import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from backends.engine.runtime import CacheFullError, Chunk, Resumes, Saves
from backends.errors import BackendError
from backends.llamacpp.library import lib
from backends.llamacpp.sizing import sizing
from backends.spec import ModelSpec
from tests.support.runtimes import CAPACITY, RUNTIMES, llama_runtime, torch_runtime
from tests.support.tiny_deepseek import deepseek_runtime
from tests.support.tiny_gguf import RARE_KINDS
from tests.support.torch_models import RECURRENT, SPARSE, WRAPPED

KINDS = RUNTIMES | {"llama-compressed": lambda folder: deepseek_runtime(folder, CAPACITY)}
KINDS |= {f"llama-{kind}": partial(llama_runtime, kind) for kind in RARE_KINDS}
HEAVY = {f"torch-{name}": partial(torch_runtime, name) for name in RECURRENT | SPARSE | WRAPPED}
TOKENS = np.random.default_rng(0).integers(10, 250, CAPACITY).tolist()
OTHER = TOKENS[::-1]


@pytest.fixture(
    scope="module",
    params=[*KINDS, *(pytest.param(name, marks=pytest.mark.heavy) for name in HEAVY)],
)
def loaded(request, tmp_path_factory):
    return (KINDS | HEAVY)[request.param](tmp_path_factory.mktemp("runtime"))


@pytest.fixture
def runtime(loaded):
    for slot in range(loaded.slots):
        loaded.truncate(slot, 0)
    return loaded


def feed(runtime, slot, tokens, start=0, rows=1):
    return np.asarray(runtime.forward([Chunk(slot, start, tokens, rows)])).copy()


def fill(runtime, slot, tokens, start=0):
    for at in range(start, len(tokens), 32):
        feed(runtime, slot, tokens[at : at + 32], at, rows=0)


def assert_close(actual, expected):
    """Batch shape changes rounding, but by far less than one wrong token changes the logits."""
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() < 0.02 * expected.std()


def test_a_changed_token_is_beyond_the_tolerance(runtime):
    with pytest.raises(AssertionError):
        assert_close(
            feed(runtime, 0, TOKENS[:30]), feed(runtime, 1, [*TOKENS[:27], 9, *TOKENS[28:30]])
        )


def test_chunked_equals_whole(runtime):
    whole = feed(runtime, 0, TOKENS[:30], rows=12)
    assert len(feed(runtime, 1, TOKENS[:13], rows=0)) == 0
    parts = [feed(runtime, 1, TOKENS[13:29], 13, rows=11), feed(runtime, 1, TOKENS[29:30], 29)]
    assert_close(np.vstack(parts), whole)


def test_batched_equals_alone(runtime):
    alone = [feed(runtime, 0, TOKENS[:20], rows=2), feed(runtime, 1, OTHER[:7], rows=3)]
    alone.append(feed(runtime, 2, TOKENS[40:51]))
    feed(runtime, 4, TOKENS[40:50])
    chunks = [
        Chunk(5, 0, TOKENS[:20], 2),
        Chunk(3, 0, OTHER[:7], 3),
        Chunk(4, 10, TOKENS[50:51], 1),
    ]
    assert_close(np.asarray(runtime.forward(chunks)), np.vstack(alone))


@pytest.mark.parametrize("length", [5, 19, 20])
def test_a_fork_equals_a_recompute_and_leaves_its_parent_alone(runtime, length):
    expected_child = feed(runtime, 0, TOKENS[:length] + OTHER[:4])
    expected_parent = feed(runtime, 1, TOKENS[:21])
    feed(runtime, 2, TOKENS[:20])
    if not runtime.can_resume(2, length):
        assert length < 20
        return
    runtime.fork(2, 3, length)
    assert_close(feed(runtime, 3, OTHER[:4], length), expected_child)
    assert_close(feed(runtime, 2, TOKENS[20:21], 20), expected_parent)


def test_a_fork_outlives_its_parent(runtime):
    expected = feed(runtime, 0, TOKENS[:21])
    feed(runtime, 1, TOKENS[:20])
    runtime.fork(1, 2, 20)
    runtime.truncate(1, 0)
    feed(runtime, 1, OTHER[:30])
    assert_close(feed(runtime, 2, TOKENS[20:21], 20), expected)


def test_a_cache_with_a_state_is_never_asked_to_copy_a_range(tmp_path, monkeypatch):
    """The caches of GLM-5 Next, Qwen 4 and Kimi K3.1 would abort."""
    runtime, ranges = RUNTIMES["llama-hybrid"](tmp_path), []
    monkeypatch.setattr(lib, "llama_memory_seq_cp", lambda *arguments: ranges.append(arguments[3:]))
    feed(runtime, 0, TOKENS[:20])
    runtime.fork(0, 1, 20)
    assert ranges == [(0, -1)]


def test_truncate_and_redo_equals_the_original(runtime):
    original = feed(runtime, 0, TOKENS[:30])
    length = 12 if runtime.can_resume(0, 12) else 0
    runtime.truncate(0, length)
    assert_close(feed(runtime, 0, TOKENS[length:30], length), original)


def test_a_full_cache_changes_nothing_and_releasing_restores_it(runtime):
    expected = feed(runtime, 0, OTHER[:11])
    runtime.truncate(0, 0)
    feed(runtime, 0, OTHER[:10])
    fill(runtime, 1, TOKENS[:-20])
    try:
        runtime.forward([Chunk(0, 10, OTHER[10:11], 1), Chunk(2, 0, TOKENS[:20], 1)])
    except CacheFullError:
        assert_close(feed(runtime, 0, OTHER[10:11], 10), expected)
    else:
        assert not runtime.can_resume(0, 5), "only a purely recurrent cache cannot fill"
    for slot in range(3):
        runtime.truncate(slot, 0)
    fill(runtime, 3, TOKENS)
    assert runtime.can_resume(3, CAPACITY)


def checkpoint_of(runtime, slot):
    is_needed = isinstance(runtime, Resumes) and runtime.needs_checkpoints
    return runtime.checkpoint(slot) if is_needed else None


@pytest.mark.parametrize("target", [2, 3], ids=["in place", "in a fork"])
def test_going_back_to_a_checkpoint_equals_a_recompute(runtime, target):
    fill(runtime, 0, TOKENS[:42])
    expected = feed(runtime, 0, OTHER[:9], 42, rows=9)
    fill(runtime, 1, TOKENS[:140])
    expected_parent = feed(runtime, 1, TOKENS[140:141], 140)
    for slot in (0, 1):
        runtime.truncate(slot, 0)
    fill(runtime, 2, TOKENS[:42])
    checkpoint = checkpoint_of(runtime, 2)
    fill(runtime, 2, TOKENS[:140], 42)
    if checkpoint is None:
        assert runtime.can_resume(2, 42)
        return
    assert not runtime.can_resume(2, 42)
    runtime.resume(2, target, 42, checkpoint)
    assert runtime.can_resume(target, 42)
    assert_close(feed(runtime, target, OTHER[:9], 42, rows=9), expected)
    if target != 2:
        assert_close(feed(runtime, 2, TOKENS[140:141], 140), expected_parent)


def test_saved_tokens_give_the_same_logits_in_another_runtime(runtime, request, tmp_path):
    if not (isinstance(runtime, Saves) and runtime.cache_format):
        pytest.skip("this cache cannot be saved")
    fill(runtime, 0, TOKENS[:70])
    checkpoint = checkpoint_of(runtime, 0)
    pieces = [runtime.save_tokens(0, start, min(start + 32, 70)) for start in (0, 32, 64)]
    expected = feed(runtime, 0, OTHER[:5], 70, rows=5)
    other = (KINDS | HEAVY)[request.node.callspec.params["loaded"]](tmp_path)
    assert other.cache_format == runtime.cache_format
    feed(other, 0, OTHER[:30])
    # It goes on from a fork that ends in the middle of a piece.
    feed(other, 1, TOKENS[:10])
    other.fork(1, 2, 10)
    for start, end, piece in zip((10, 32, 64), (32, 64, 70), pieces, strict=True):
        other.restore_tokens(2, start, end, piece)
    if checkpoint is not None:
        other.resume(2, 2, 70, checkpoint)
    assert_close(feed(other, 2, OTHER[:5], 70, rows=5), expected)


@pytest.mark.parametrize("kind", ["window", "delta-hybrid"])
def test_saved_tokens_hold_no_window_and_no_state(kind, tmp_path):
    runtime = llama_runtime(kind, tmp_path)
    fill(runtime, 0, TOKENS[:60])
    first, last, double = (len(runtime.save_tokens(0, *run)) for run in [(0, 8), (52, 60), (0, 16)])
    assert first == last == pytest.approx(double / 2, rel=0.1)


@pytest.mark.parametrize("kind", ["full", "window", "delta-hybrid"])
def test_a_restore_that_fails_changes_nothing(kind, tmp_path):
    runtime = llama_runtime(kind, tmp_path)
    fill(runtime, 0, TOKENS[:100])
    saved = runtime.save_tokens(0, 0, 100)
    expected = feed(runtime, 0, OTHER[:1], 100)
    runtime.truncate(0, 0)
    fill(runtime, 0, TOKENS[:100])
    with pytest.raises(BackendError, match="cannot restore"):
        runtime.restore_tokens(1, 0, 100, saved[:-40])
    runtime.restore_tokens(1, 0, 100, saved)
    with pytest.raises(CacheFullError):
        runtime.restore_tokens(2, 0, 100, saved)
    assert_close(feed(runtime, 0, OTHER[:1], 100), expected)
    fill(runtime, 2, TOKENS[:50])


@pytest.mark.parametrize(
    ("window", "capacity", "running", "ids"),
    [(0, 16384, 64, 97), (128, 131072, 64, 81), (1024, 131072, 16, 20), (4096, 16384, 64, 68)],
)
def test_the_windows_of_real_models_take_a_small_part_of_a_large_cache(
    window, capacity, running, ids, monkeypatch
):
    monkeypatch.setattr(lib, "llama_model_n_swa", lambda _: window)
    model = SimpleNamespace(handle=None, has_state=False)
    size = sizing(model, ModelSpec(source="a", cache_tokens=capacity), capacity)
    assert (size.max_running, size.settings["n_seq_max"]) == (running, ids)


@pytest.mark.heavy
def test_a_window_cache_is_window_sized_and_serves_many_long_sequences(tmp_path, caplog):
    caplog.set_level("DEBUG", "backends.llamacpp.library")
    runtime = llama_runtime("window", tmp_path, 4096, max_running=None)
    cells = int(re.search(r" SWA KV cache, size = (\d+)", caplog.text)[1])
    assert cells <= runtime.capacity / 4
    assert runtime.max_running == 64
    tokens = TOKENS * 3
    fill(runtime, 0, tokens)
    for slot in range(1, 5):
        runtime.fork(slot - 1, slot, len(tokens))
        fill(runtime, slot, tokens := tokens + OTHER[slot : slot + 200], len(tokens) - 200)
    assert len(tokens) > cells
    fill(runtime, 5, tokens)
    assert_close(*(feed(runtime, slot, [20], len(tokens)) for slot in (4, 5)))

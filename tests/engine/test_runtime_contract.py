"""What every Runtime promises the engine."""

import numpy as np
import pytest

from backends.engine.runtime import CacheFullError, Chunk
from backends.llamacpp.library import lib
from tests.support.runtimes import CAPACITY, RUNTIMES
from tests.support.tiny_deepseek import deepseek_runtime

KINDS = RUNTIMES | {"llama-compressed": lambda folder: deepseek_runtime(folder, CAPACITY)}
TOKENS = np.random.default_rng(0).integers(10, 250, CAPACITY).tolist()
OTHER = TOKENS[::-1]


@pytest.fixture(scope="module", params=KINDS)
def loaded(request, tmp_path_factory):
    return KINDS[request.param](tmp_path_factory.mktemp("runtime"))


@pytest.fixture
def runtime(loaded):
    for slot in range(loaded.slots):
        loaded.truncate(slot, 0)
    return loaded


def feed(runtime, slot, tokens, start=0, rows=1):
    return np.asarray(runtime.forward([Chunk(slot, start, tokens, rows)])).copy()


def fill(runtime, slot, tokens):
    for start in range(0, len(tokens), 32):
        feed(runtime, slot, tokens[start : start + 32], start, rows=0)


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

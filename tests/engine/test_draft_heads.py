"""Multi-token prediction heads, on libllama."""

import numpy as np
import pytest

from backends.engine.drafts.head import Wanted
from backends.engine.runtime import Chunk
from backends.errors import LoadError
from backends.process.loading import load_engines
from backends.spec import ModelSpec
from tests.support import heads
from tests.support.driving import Eager, greedy, run

pytestmark = pytest.mark.heavy
TOKENS = np.random.default_rng(0).integers(20, 280, 90).tolist()


def engine_of(path, **settings):
    spec = ModelSpec(source=str(path), backend="llama", threads=1, max_running=4, lookup=False)
    [engine] = load_engines(spec.model_copy(update=settings), path.parent)
    engine.speculator._pricing = Eager()
    while engine.scheduler.cache.evict():
        pass
    return engine


def tokens_of(outcome):
    return [score.token for score in outcome.scores[0]]


@pytest.mark.parametrize("architecture", heads.ARCHITECTURES)
def test_a_head_is_found_and_changes_no_reply(architecture, tmp_path):
    path = heads.write_with_head(tmp_path, architecture)
    engines = engine_of(path), engine_of(path, draft_head=False)
    requests = [greedy(TOKENS[:length], 12) for length in (5, 50, 60)]
    drafted, plain = (list(map(tokens_of, run(each, *requests))) for each in engines)
    assert drafted == plain
    assert [each.speculator.drafted > 20 for each in engines] == [True, False]


@pytest.mark.parametrize("architecture", heads.ARCHITECTURES)
def test_drafts_are_the_same_however_the_slot_came_by_its_tokens(
    architecture, tmp_path, monkeypatch
):
    monkeypatch.setattr("backends.llamacpp.heads.head.DOUBTFUL", -np.inf)
    runtime = engine_of(heads.write_with_head(tmp_path, architecture)).runtime

    def read(slot, start, end):
        runtime.forward([Chunk(slot, start, TOKENS[start:end], 1)])

    def guess(slot, length):
        return runtime.head.draft([Wanted(slot, length, [TOKENS[length]], 3)])

    expected = []
    for length in range(70, 80):
        read(0, 0, length)
        expected.append(guess(0, length))
        runtime.truncate(0, 0)
    read(1, 0, 40)
    read(1, 40, 69)
    runtime.fork(1, 2, 69)
    runtime.truncate(1, 0)
    given = []
    for length in range(70, 80):
        read(2, length - 1, length)
        if runtime.rewinds:
            runtime.forward([Chunk(2, length, [30, 31], 2)])
            runtime.truncate(2, length)
        given.append(guess(2, length))
    # Rounding differs with the size of a batch, and may turn a close guess.
    assert sum(a == b for a, b in zip(given, expected, strict=True)) >= 8
    assert len(set(map(str, expected))) > 3


def test_after_a_wrong_draft_a_hybrid_drafts_on_from_the_tokens_that_were_right(tmp_path):
    runtime = engine_of(heads.write_with_head(tmp_path, "qwen35")).runtime
    runtime.forward([Chunk(0, 0, TOKENS[:22], 1), Chunk(1, 0, TOKENS[:20], 1)])
    expected = runtime.head.draft([Wanted(0, 22, TOKENS[22:23], 1)])
    runtime.fork(1, 2, 20)
    runtime.forward([Chunk(1, 20, [*TOKENS[20:22], 7], 3)])
    runtime.truncate(1, 0)
    runtime.fork(2, 1, 20)
    assert not runtime.head.can_draft(Wanted(1, 20, [TOKENS[20], 8, 9], 1))
    assert runtime.head.draft([Wanted(1, 20, TOKENS[20:23], 1)]) == expected


def test_a_head_in_a_file_of_its_own_drafts_as_one_in_the_model_does(tmp_path):
    guesses = []
    for apart in (False, True):
        (folder := tmp_path / str(apart)).mkdir()
        runtime = engine_of(heads.write_with_head(folder, "qwen35", apart=apart)).runtime
        runtime.forward([Chunk(slot, 0, TOKENS[slot:40], 1) for slot in range(4)])
        guesses.append(runtime.head.draft([Wanted(s, 40 - s, [30 + s], 1) for s in range(4)]))
    assert guesses[0] == guesses[1]


def test_a_head_that_does_not_fit_is_left_out_unless_it_was_asked_for(tmp_path):
    path = heads.write_with_head(tmp_path, "qwen35", apart=True).rename(tmp_path / "kept")
    path = path.replace(heads.write_with_head(tmp_path, "gemma4"))
    assert engine_of(path).speculator.model is None
    with pytest.raises(LoadError, match=r"`draft_head`.*is for gemma4 .*, and not for qwen35"):
        engine_of(path, draft_head=str(tmp_path / "mtp-tiny-F32.gguf"))
    (tmp_path / "mtp-tiny-F32.gguf").unlink()
    with pytest.raises(LoadError, match="has none"):
        engine_of(path, draft_head=True)


def test_a_trained_head_saves_passes(tmp_path):
    # With so few kinds of token, a guess needs the model's state and not just the last token.
    texts = np.random.default_rng(0).integers(40, 46, (4, 56)).tolist()
    (folder := tmp_path / "trained").mkdir()
    heads.train_qwen(folder, texts)
    requests = [greedy(text[:8], 48) for text in texts]
    drafting = engine_of(folder, draft_tokens=2, quantize="f32")
    engines = drafting, engine_of(folder, draft_head=False, quantize="f32")
    drafted, plain = ([run(engine, each)[0] for each in requests] for engine in engines)
    assert list(map(tokens_of, drafted)) == list(map(tokens_of, plain))
    passes = [sum(each.usage.passes for each in way) for way in (drafted, plain)]
    assert passes[0] < 0.6 * passes[1]
    assert drafting.speculator.kept > 0.7 * drafting.speculator.drafted

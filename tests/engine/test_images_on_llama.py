"""Each way of placing an image, on each kind of cache, against libmtmd's own evaluation."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image as Pillow

from backends.base import Image
from backends.engine.encoding import Encoding
from backends.engine.runtime import CacheFullError, Chunk, PlacedTile
from backends.images import decode
from backends.llamacpp.context import Context
from backends.llamacpp.library import lib
from backends.llamacpp.model import GGUFModel
from backends.llamacpp.runtime import LlamaRuntime
from backends.llamacpp.tower import LlamaTower, mtmd
from backends.process.loading import load_engines
from backends.spec import ModelSpec
from tests.support.driving import Eager, finish, run
from tests.support.heads import write_with_head
from tests.support.sight import asking, image_of, tokens_of
from tests.support.tiers import Tiered, source, text
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_mmproj import write_mmproj

pytestmark = pytest.mark.heavy

KINDS = {
    "full": ("full", "qwen"),
    "mrope": ("mrope", "qwen-deep"),
    "mrope-hybrid": ("delta-hybrid", "qwen"),
    "window": ("window", "gemma"),
}
SPEC = ModelSpec(source="tiny", cache_tokens=2048, max_running=4, batch_tokens=48, threads=1)


def noise(seed, width, height, detail="high"):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return image_of(Pillow.fromarray(pixels), detail)


# On Qwen: 12 by 6 tokens, one column of 9, and 20 by 15.
WIDE, THIN, LARGE = noise(0, 96, 48), noise(1, 8, 72), noise(2, 160, 120)


@pytest.fixture(autouse=True)
def _same_passes(monkeypatch):
    """Or the clock would decide which tokens share a pass, and so how they are rounded."""
    is_ready = Encoding.is_ready
    monkeypatch.setattr(Encoding, "is_ready", lambda encoding, patience: is_ready(encoding, 60))
    monkeypatch.setattr("backends.engine.sight.TURN_SECONDS", 600)
    monkeypatch.setattr("backends.engine.pace.Pace.tokens_beside_streams", SPEC.batch_tokens)


@pytest.fixture(scope="module", params=KINDS)
def files(request, tmp_path_factory):
    folder, (cache, projector) = tmp_path_factory.mktemp("sight"), KINDS[request.param]
    model = GGUFModel(write_gguf(folder / "tiny.gguf", cache, context=2048))
    tower = LlamaTower(write_mmproj(folder / "mmproj.gguf", projector), model, SPEC, 48, None)
    return SimpleNamespace(model=model, tower=tower)


def tiered(files, folder=None, **settings):
    spec = SPEC.model_copy(update=settings)
    return Tiered(folder, LlamaRuntime(files.model, spec, spec.cache_tokens, files.tower))


def by_libmtmd(files, parts, reply):
    """The logprobs of the reply's tokens."""
    context = Context(files.model, SPEC, n_ctx=2048, n_batch=1024, n_ubatch=1024)
    position, logprobs = lib.llama_pos(0), []
    for part in parts:
        if isinstance(part, Image):
            evaluate_image(files.tower.handle, context.handle, decode(part.data), position)
        else:
            context.process([Chunk(0, position.value, part, 1)])
            position.value += len(part)
    for token in reply:
        row = np.ctypeslib.as_array(lib.llama_get_logits(context.handle), (files.model.vocab_size,))
        logprobs.append(row[token] - np.logaddexp.reduce(row))
        context.process([Chunk(0, position.value + len(logprobs) - 1, [token], 1)])
    context.close()
    return logprobs


def evaluate_image(tower, context, picture, position):
    pixels = np.ctypeslib.as_ctypes(np.array(picture).ravel())
    bitmap, chunks = mtmd.mtmd_bitmap_init(*picture.size, pixels), mtmd.mtmd_input_chunks_init()
    marker = mtmd.mtmd_input_text(mtmd.mtmd_default_marker(), len("<__media__>"), False, True)
    assert not mtmd.mtmd_tokenize(tower, chunks, marker, (ctypes.c_void_p * 1)(bitmap), 1)
    start, end = position.value, ctypes.byref(position)
    assert not mtmd.mtmd_helper_eval_chunks(tower, context, chunks, start, 0, 1024, False, end)


def check(files, parts, outcome, index=0):
    assert outcome.error is None
    reply, logprobs = zip(*((s.token, s.logprob) for s in outcome.scores[index]), strict=True)
    np.testing.assert_allclose(logprobs, by_libmtmd(files, parts, reply), atol=0.03)


def test_images_among_other_requests_give_libmtmds_logits(files):
    engine = tiered(files).engine
    prompts = [
        (text(0, 5), WIDE, text(1, 3), THIN, WIDE, text(2, 4)),
        (THIN, text(3, 20)),
        (text(4, 150),),
        (text(0, 5), WIDE, text(5, 7)),
    ]
    outcomes = run(engine, *(asking(engine, *parts, n=2) for parts in prompts))
    for parts, outcome in zip(prompts, outcomes, strict=True):
        check(files, parts, outcome, 1)


def test_a_later_question_starts_after_the_image_and_drafts(files):
    engine = tiered(files).engine
    engine.speculator.most, engine.speculator.looks_up, engine.speculator._pricing = (
        4,
        True,
        Eager(),
    )
    opening = text(0, 20), WIDE, text(1, 20)
    for number in range(3):
        parts = *opening, text(number + 2, 30), THIN, text(8, 5)
        [outcome] = run(engine, asking(engine, *parts, max_tokens=12, prediction=text(9, 12)))
        check(files, parts, outcome)
    assert outcome.usage.cached_tokens == len(tokens_of(engine, *opening))
    assert engine.speculator.drafted


@pytest.mark.parametrize("before", [0, 220, 256])
def test_a_prompt_comes_back_from_the_disk_after_a_restart(files, tmp_path, before):
    """On Qwen, the large image covers a whole piece of the saved prompt, and parts of two more."""
    opening = text(0, before + 1), LARGE, THIN, text(1, 80)
    first = tiered(files, tmp_path)
    [outcome] = run(first.engine, asking(first.engine, *opening))
    first.close()
    again = tiered(files, tmp_path)
    parts = *opening, [score.token for score in outcome.scores[0]], WIDE, text(2, 5)
    [outcome] = run(again.engine, asking(again.engine, *parts))
    check(files, parts, outcome)
    assert source(outcome)[0] == "disk"
    assert source(outcome)[1] >= len(tokens_of(again.engine, *opening))
    other = *opening[:1], noise(9, 160, 120), *opening[2:]
    check(files, other, *run(again.engine, asking(again.engine, *other)))


def test_preemption_and_a_cancel_inside_a_tile_leave_the_cache_right(files):
    engine = tiered(files, cache_tokens=512).engine
    engine.add(0, asking(engine, text(0, 30), WIDE, text(1, 5)), 0.0)
    while not any(s.span_at(s.computed - 1) for s in engine.scheduler.running):
        engine.step()
    finish(engine, engine.cancel(0))
    prompts = [(text(seed, 30), WIDE, text(1, 40)) for seed in range(4)]
    outcomes = run(engine, *(asking(engine, *parts, max_tokens=100) for parts in prompts))
    assert engine.scheduler.preemptions
    for parts, outcome in zip(prompts, outcomes, strict=True):
        check(files, parts, outcome)


def test_low_detail_is_one_tile_of_at_most_512_pixels(files):
    parts = files.tower.lay_out(Pillow.new("RGB", (1024, 64)), "low")
    [tile] = (part for part in parts if not isinstance(part, int))
    assert tile.tokens == (16 if not tile.is_causal else 64 * 4)


def test_an_encoding_that_is_left_inside_a_tile_spoils_no_other(files):
    picture, pauses = decode(WIDE.data), iter(range(2))
    [expected] = files.tower.encode(picture, "high", lambda: None)

    def pause():
        if next(pauses, None) is None:
            raise KeyError

    with pytest.raises(KeyError):
        list(files.tower.encode(decode(THIN.data), "high", pause))
    np.testing.assert_array_equal(*files.tower.encode(picture, "high", lambda: None), expected)


@pytest.mark.parametrize("files", ["window"], indirect=True)
def test_a_non_causal_tile_is_taken_back_if_the_rest_of_its_step_finds_no_room(files):
    runtime = tiered(files, cache_tokens=256).runtime
    picture = decode(WIDE.data)
    [tile] = (each for each in files.tower.lay_out(picture, "high") if not isinstance(each, int))
    placed = PlacedTile(0, tile, *files.tower.encode(picture, "high", lambda: None))
    image = Chunk(0, 0, [-1] * tile.tokens, 1, tiles=[placed])
    for start in range(0, 224, 32):
        runtime.forward([Chunk(1, start, text(0, 32), 0)])
    with pytest.raises(CacheFullError):
        runtime.forward([Chunk(1, 224, text(0, 32), 1), image])
    both = runtime.forward([Chunk(1, 224, text(0, 8), 2), image]).copy()
    runtime.truncate(0, 0)
    np.testing.assert_allclose(both[2:], runtime.forward([image]), atol=0.03)


@pytest.mark.parametrize(("architecture", "projector"), [("qwen35", "qwen"), ("gemma4", "gemma")])
def test_a_draft_head_drafts_after_images_and_changes_no_reply(architecture, projector, tmp_path):
    path = write_with_head(tmp_path, architecture)
    write_mmproj(tmp_path / "mmproj-tiny-F32.gguf", projector)
    opening = text(0, 5), WIDE, text(1, 20)
    prompts = [(*opening, THIN, text(2, 1)), (text(3, 40),), (*opening, text(4, 7))]
    replies = []
    for has_head in (True, False):
        settings = {"source": str(path), "backend": "llama", "cache_tokens": 512, "lookup": False}
        [engine] = load_engines(
            SPEC.model_copy(update=settings | {"draft_head": has_head}), tmp_path
        )
        engine.speculator._pricing, before = Eager(), engine.speculator.drafted
        outcomes = run(engine, asking(engine, *prompts[0], max_tokens=12))
        assert (engine.speculator.drafted > before + 5) == has_head
        outcomes += run(engine, *(asking(engine, *each, max_tokens=12, n=2) for each in prompts))
        assert not any(each.error for each in outcomes)
        replies.append([[score.token for score in each.scores[0]] for each in outcomes])
    assert replies[0] == replies[1]

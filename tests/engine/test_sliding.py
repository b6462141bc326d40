"""Generating past the context."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.engine.runtime import Chunk
from backends.llamacpp.loader import load as load_llama
from backends.pytorch.loader import load as load_torch
from backends.spec import ModelSpec
from tests.support import scripted, tiny
from tests.support.driving import finish, greedy, run
from tests.support.runtimes import RUNTIMES
from tests.support.scripted import PIECES, ScriptedRuntime


class Watched(ScriptedRuntime):
    """Keeps what the model had in view each time that it was asked for a token."""

    def forward(self, chunks):
        logits = super().forward(chunks)
        for chunk in chunks:
            held = [token for _, token in self._held[chunk.slot]]
            assert len(held) <= 32
            if chunk.rows:
                self.views.append(held)
        return logits


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(1, 31), min_size=1, max_size=4),
    anchor=st.sampled_from([0, 4, 16]),
    capacity=st.sampled_from([32, 50, 500]),
    kind=st.sampled_from(["moves", "recomputes", "recurrent", "checkpointed"]),
)
@pytest.mark.heavy
def test_the_anchor_stays_the_rest_slides_and_shared_prefixes_are_untouched(
    lengths, anchor, capacity, kind
):
    options = {"recurrent": scripted.CACHE_KINDS[1], "checkpointed": scripted.CACHE_KINDS[-1]}
    runtime = Watched(capacity, batch_tokens=16, **options.get(kind, {}))
    runtime.can_shift, runtime.views = kind == "moves", []
    engine = scripted.engine(runtime, 32)
    prompts = [[*range(length - 1), 200 + at] for at, length in enumerate(lengths)]
    outcomes = run(engine, *(greedy(prompt, 80, anchor=anchor) for prompt in prompts))
    texts = [
        prompt + [PIECES.index(s.piece) for s in each.scores[0]]
        for prompt, each in zip(prompts, outcomes, strict=True)
    ]
    for prompt, text, outcome in zip(prompts, texts, outcomes, strict=True):
        assert len(text) == len(prompt) + 80
        assert text[:anchor] + text[anchor + outcome.usage.dropped_tokens : -1] in runtime.views
    load = engine.load()
    assert load.cache_parked == runtime.used
    # What is left in the cache is fit for others.
    for text in texts:
        fresh = scripted.engine(ScriptedRuntime(), 32)
        assert (
            run(engine, greedy(text[:25], 3))[0].scores
            == run(fresh, greedy(text[:25], 3))[0].scores
        )


@pytest.mark.parametrize("name", [name for name in RUNTIMES if name != "scripted"])
def test_every_kind_of_model_goes_on_past_its_context(name, tmp_path):
    engine = scripted.engine(RUNTIMES[name](tmp_path), 48)
    engine.tokenizer.piece = lambda token: b"x"
    for job in range(2):
        engine.add(job, greedy(range(20, 60), 200, anchor=8, n=2), 0.0)
    for outcome in finish(engine).values():
        assert (outcome.error, outcome.usage.completion_tokens) == (None, 400)


@pytest.mark.parametrize("load", [load_llama, load_torch])
@pytest.mark.parametrize("kv_cache", ["auto", "float16", "int8"])
def test_moved_keys_equal_keys_computed_in_their_new_place(load, kv_cache, tmp_path):
    """With one layer, a key depends only on its token and its position."""
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 4.0}
    rope |= {
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    tiny.save_model(tmp_path / "m", "llama", num_hidden_layers=1, head_dim=32, rope_parameters=rope)
    quantize = "f32" if load is load_llama else None
    spec = ModelSpec(source=str(tmp_path / "m"), quantize=quantize, kv_cache=kv_cache)
    runtime, tokens = load(spec, tmp_path).runtime, list(range(20, 80))

    def last_row(slot, start, given):
        return np.asarray(runtime.forward([Chunk(slot, start, given, 1)])).copy()

    expected, unshifted = (
        last_row(0, 0, [*tokens[:4], *tokens[24:], 7]),
        last_row(1, 0, [*tokens, 7]),
    )
    last_row(2, 0, tokens)
    runtime.fork(2, 3, 24)
    assert runtime.can_shift
    runtime.shift(2, 4, 20)
    tolerance = 0.1 * expected.std()
    assert (
        np.abs(last_row(2, 40, [7]) - expected).max()
        < tolerance
        < np.abs(unshifted - expected).max()
    )
    assert np.abs(last_row(3, 24, [*tokens[24:], 7]) - unshifted).max() < tolerance

"""Every kind of cache comes back from memory and from disk as it was."""

from functools import partial

import numpy as np
import pytest

from backends.llamacpp.model import GGUFModel
from backends.llamacpp.runtime import LlamaRuntime
from backends.spec import ModelSpec
from tests.support.scripted import ScriptedRuntime
from tests.support.tiers import CAPACITY, CONTEXT, Tiered, text
from tests.support.tiny_gguf import GGUF_KINDS, write_gguf


def _llama(kind, folder, **settings):
    if not (path := folder / "tiny.gguf").exists():
        write_gguf(path, kind, context=CONTEXT)
    spec = ModelSpec(source="tiny", cache_tokens=CAPACITY, max_running=4, threads=1, **settings)
    return LlamaRuntime(GGUFModel(path), spec, CONTEXT)


def _torch(architecture, folder, kv_cache="auto", **settings):
    from tests.support import tiny
    from tests.support.torch_models import runtime_of

    model = tiny.random_model(architecture, head_dim=16, **settings)
    return runtime_of(model, capacity=CAPACITY, context=CONTEXT, kv_cache=kv_cache)


def _forgetful_torch(name, folder):
    from tests.support.torch_models import model_of, runtime_of

    return runtime_of(model_of(name), capacity=CAPACITY, context=CONTEXT, windows=500)


QUICK = {
    "scripted-hybrid": lambda _: ScriptedRuntime(CAPACITY, rewinds=False, checkpoint_bytes=10**6),
    **{f"llama-{kind}": partial(_llama, kind) for kind in GGUF_KINDS},
}
HEAVY = {
    "llama-without-flash": partial(_llama, "full", flash_attention=False),
    "torch-full": partial(_torch, "qwen3"),
    "torch-window": partial(_torch, "gemma2", sliding_window=8),
    "torch-window-only": partial(_forgetful_torch, "gemma2"),
    "torch-delta": partial(_forgetful_torch, "qwen3_5_text"),
    "torch-mamba": partial(_forgetful_torch, "mamba2"),
    "torch-int8": partial(_torch, "qwen3", kv_cache="int8"),
    "torch-mixed": partial(_torch, "qwen3", kv_cache="mixed"),
}


@pytest.fixture(params=[*QUICK, *(pytest.param(name, marks=pytest.mark.heavy) for name in HEAVY)])
def new_runtime(request, tmp_path):
    return partial((QUICK | HEAVY)[request.param], tmp_path)


def logprobs(tiered, prompt):
    """Of one fixed continuation's rivals too, so that a close draw changes nothing."""
    outcome = tiered.ask(prompt, 1, logprobs=20)
    return outcome.usage, [each.logprob for each in outcome.scores[0][0].top]


def test_a_prompt_is_reused_after_other_traffic_and_a_restart(new_runtime, tmp_path):
    opening, folder = text(0, 700), tmp_path / "cache"
    prompts = {
        "the same": opening + text(1, 20),
        "the next turn": opening + text(1, 20) + text(2, 30),
        "another chat": opening + text(3, 20),
    }
    reference, expected = Tiered(None, new_runtime(), memory=0), {}
    for name, prompt in prompts.items():
        reference.empty_live_cache()
        usage, expected[name] = logprobs(reference, prompt)
        assert usage.cached_tokens == 0

    def check(tiered, name, tier):
        usage, actual = logprobs(tiered, prompts[name])
        assert usage.cache_tier == tier
        assert usage.cached_tokens >= 0.9 * len(prompts[name]), name
        # The cache rounds to 16 or 8 bits, and passes of other sizes round otherwise.
        np.testing.assert_allclose(actual, expected[name], atol=0.02, err_msg=name)

    first = Tiered(folder, new_runtime())
    first.ask(prompts["the same"])
    for seed in range(10, 18):
        first.ask(text(seed, 700))
    # Eviction may have spared it, and a recurrent model's cache never fills.
    first.empty_live_cache()
    check(first, "the same", "memory")
    first.close()
    for name in prompts:
        restarted = Tiered(folder, new_runtime())
        check(restarted, name, "disk")
        restarted.close()


def test_what_is_restored_gives_exactly_the_logits_of_the_live_cache(new_runtime, tmp_path):
    prompt, folder = text(0, 700), tmp_path / "cache"
    first = Tiered(folder, new_runtime())
    first.ask(prompt)
    live, expected = logprobs(first, prompt)
    first.close()
    restored, actual = logprobs(Tiered(folder, new_runtime()), prompt)
    assert (live.cache_tier, restored.cache_tier) == ("live", "disk")
    assert restored.cached_tokens == live.cached_tokens
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_restore_adds_to_what_the_live_cache_has(new_runtime):
    opening, tiered = text(0, 300), Tiered(None, new_runtime())
    prompt = opening + text(1, 400)
    _, expected = logprobs(tiered, prompt)
    tiered.empty_live_cache()
    tiered.ask(opening, 0)
    usage, actual = logprobs(tiered, prompt)
    assert (usage.cache_tier, usage.cached_tokens) == ("memory", len(prompt) - 1)
    np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize(("flash", "tier"), [(None, "live"), (False, "memory")])
def test_an_idle_prompt_leaves_a_cache_in_which_it_would_slow_others(tmp_path, flash, tier):
    tiered = Tiered(None, _llama("full", tmp_path, flash_attention=flash))
    _, expected = logprobs(tiered, prompt := text(0, 400))
    tiered.ask(prompt[:3] + text(1, 20))
    assert (tiered.engine.load().cache_parked < 50) == (tier == "memory")
    usage, actual = logprobs(tiered, prompt)
    assert (usage.cache_tier, usage.cached_tokens) == (tier, 399)
    np.testing.assert_allclose(actual, expected, atol=0.02)

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from backends.base import Sampling
from backends.engine.sampler import Sampler, filtered, log_probabilities, most_likely


def reference(logits, sampling):
    """The probabilities that transformers would sample from."""
    scores = torch.tensor(logits, dtype=torch.float64)[None] / sampling.temperature
    if sampling.top_k > 0:
        scores = TopKLogitsWarper(sampling.top_k)(None, scores)
    scores = MinPLogitsWarper(sampling.min_p)(None, TopPLogitsWarper(sampling.top_p)(None, scores))
    return scores[0].softmax(-1).numpy()


def random_logits(size, spread, seed=0):
    return np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)


@given(
    seed=st.integers(0, 1000),
    spread=st.sampled_from([0.1, 2, 10]),
    top_k=st.sampled_from([0, 1, 40, 4000, 10**6]),
    top_p=st.sampled_from([0.01, 0.5, 0.95, 0.9999, 1]),
    min_p=st.sampled_from([0, 0.05, 1]),
)
def test_the_filters_keep_what_a_full_sort_keeps(seed, spread, **filters):
    logits, sampling = random_logits(5000, spread, seed), Sampling(**filters)
    weights = filtered(np.exp(logits - logits.max()), sampling)
    assert np.abs(weights / weights.sum() - reference(logits, sampling)).sum() < 2e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6, "top_p": 0.9},
        {"temperature": 1.5, "top_p": 0.3},
        {"top_k": 20, "top_p": 0.8},
        {"min_p": 0.05, "top_p": 0.95},
    ],
)
def test_draws_follow_the_exact_distribution(options):
    logits, draws = random_logits(700, 2.5), 20_000
    sampling = Sampling(seed=1, **options)
    sampler = Sampler(sampling, [0])
    counts = np.bincount([sampler.sample(logits) for _ in range(draws)], minlength=len(logits))
    expected = reference(logits, sampling) * draws
    assert not counts[expected == 0].any()
    common = expected > 10
    chi_squared = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert chi_squared < common.sum() + 4 * np.sqrt(2 * common.sum())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0]),
        # Token 1 is in the prompt, which only this penalty counts.
        ({"repetition_penalty": 5}, [0, 2, 0, 0]),
        ({"logit_bias": {2: 1.5, 0: -1}}, [2, 2, 2, 2]),
    ],
)
def test_penalties_and_bias(options, expected):
    logits = np.array([3, 2, 1, -1], np.float32)
    sampler = Sampler(Sampling(temperature=0, **options), [1])
    assert [sampler.sample(logits) for _ in expected] == expected
    assert logits.tolist() == [3, 2, 1, -1]


def test_a_seeds_record_settles_draws_and_is_extended():
    logits, draws = random_logits(700, 1), [5, 6]
    sampler = Sampler(Sampling(seed=1), [0], draws=draws)
    assert [sampler.sample(logits) for _ in range(4)] == draws
    assert (draws[:2], len(draws)) == ([5, 6], 4)


def test_a_seed_repeats_without_a_record():
    def draws(seed, sample):
        sampler = Sampler(Sampling(seed=seed), [0], sample)
        return [sampler.sample(random_logits(700, 1)) for _ in range(8)]

    assert draws(7, 0) == draws(7, 0) != draws(7, 1) != draws(8, 0)


def test_logprobs_are_finite_for_impossible_tokens():
    logprobs = log_probabilities(np.array([-np.inf, 0, 0], np.float32))
    assert logprobs.tolist() == pytest.approx([-9999, np.log(0.5), np.log(0.5)])
    assert most_likely(logprobs, 20).tolist() == [1, 2, 0]

import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from backends.base import Sampling
from backends.engine.draws import Draw, draw_on_host
from backends.engine.sampler import Sampler, filtered, log_probabilities, most_likely
from backends.errors import LoadError
from backends.pytorch.device_sampler import checked_search, draw_on_device, within_top_p
from tests.support.kernels import require_kernels
from tests.support.torch_models import DEVICE


def reference(logits, sampling):
    """The probabilities that transformers would sample from."""
    scores = torch.tensor(logits, dtype=torch.float64)[None] / sampling.temperature
    if sampling.top_k > 0:
        scores = TopKLogitsWarper(sampling.top_k)(None, scores)
    scores = MinPLogitsWarper(sampling.min_p)(None, TopPLogitsWarper(sampling.top_p)(None, scores))
    return scores[0].softmax(-1).numpy()


@pytest.fixture(params=["host", "device"])
def draw(request):
    if request.param == "host":
        return draw_on_host
    return lambda logits, draws: draw_on_device(torch.from_numpy(logits).to(DEVICE), draws)


def sequence(draw, sampler, logits, length):
    tokens = []
    for _ in range(length):
        tokens.append(draw(logits[None], [Draw(sampler)])[0].token)
        sampler.remember(tokens[-1])
    return tokens


def random_logits(size, spread, seed=0):
    return np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)


@pytest.mark.parametrize("spread", [0.1, 2, 10])
@pytest.mark.parametrize("top_k", [0, 40, 4000, 10**6])
@pytest.mark.parametrize(
    ("top_p", "min_p"), [(0.01, 0), (0.5, 0.05), (0.95, 0), (0.9999, 0), (1, 1)]
)
def test_the_filters_keep_what_a_full_sort_keeps(spread, top_k, top_p, min_p):
    logits, sampling = random_logits(5000, spread), Sampling(1, top_p, top_k, min_p)
    weights = filtered(np.exp(logits - logits.max()), sampling)
    assert np.abs(weights / weights.sum() - reference(logits, sampling)).sum() < 2e-3


FILTERS = pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6, "top_p": 0.9},
        {"temperature": 1.5, "top_p": 0.3},
        {"top_k": 20, "top_p": 0.8},
        {"min_p": 0.05, "top_p": 0.95},
    ],
)


@FILTERS
@pytest.mark.heavy
def test_draws_follow_the_exact_distribution(draw, options):
    logits, draws = random_logits(700, 2.5), 20_000
    sampling = Sampling(seed=1, **options)
    rows = [Draw(Sampler(sampling, [0], sample)) for sample in range(draws)]
    tokens = [each.token for each in draw(np.tile(logits, (draws, 1)), rows)]
    assert_follows(tokens, logits, sampling)


@FILTERS
@pytest.mark.heavy
def test_compiled_draws_follow_it_too(options):
    library = pytest.importorskip("backends.llamacpp.library", exc_type=LoadError)
    require_kernels()
    random.seed(0)
    logits, sampling, quick = (
        random_logits(701, 2.5),
        Sampling(**options),
        library.kernels.quick_draw,
    )
    logits[::7] = -np.inf
    sampler = Sampler(sampling, [0])
    with patch("backends.engine.sampler._UNSEEDED", np.random.default_rng(0)):
        assert_follows(
            [sampler.sample(logits, None, quick) for _ in range(20_000)], logits, sampling
        )


def assert_follows(tokens, logits, sampling):
    counts = np.bincount(tokens, minlength=len(logits))
    expected = reference(logits, sampling) * len(tokens)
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
def test_penalties_and_bias(draw, options, expected):
    logits = np.array([3, 2, 1, -1], np.float32)
    sampler = Sampler(Sampling(temperature=0, **options), [1])
    assert sequence(draw, sampler, logits, 4) == expected
    assert logits.tolist() == [3, 2, 1, -1]


def test_a_seed_repeats(draw):
    def draws(seed, sample):
        return sequence(draw, Sampler(Sampling(seed=seed), [0], sample), random_logits(700, 1), 8)

    assert draws(7, 0) == draws(7, 0) != draws(7, 1) != draws(8, 0)


def test_rows_of_every_kind_share_a_batch(draw):
    logits = np.stack([random_logits(300, 3, seed) for seed in range(5)])
    logits[4, 7] = np.nan
    narrow = [Sampling(temperature=0), Sampling(top_k=1), Sampling(top_p=0), Sampling(), Sampling()]
    draws = [
        Draw(Sampler(sampling, [0]), logprobs=row or None) for row, sampling in enumerate(narrow)
    ]
    draws[3] = Draw(token=9, logprobs=0)
    results = draw(logits, draws)
    logprobs = torch.tensor(logits).log_softmax(-1)
    assert [each.token for each in results[:4]] == [*logits[:3].argmax(1), 9]
    assert (results[0].logprob, results[3].top, results[4]) == (None, [], None)
    assert results[3].logprob == pytest.approx(logprobs[3, 9].item(), abs=1e-5)
    assert [token for token, _ in results[2].top] == logprobs[2].topk(2).indices.tolist()


def test_logprobs_are_finite_for_impossible_tokens():
    logprobs = log_probabilities(np.array([-np.inf, 0, 0], np.float32))
    assert logprobs.tolist() == pytest.approx([-9999, np.log(0.5), np.log(0.5)])
    assert most_likely(logprobs, 20).tolist() == [1, 2, 0]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_p": 0.5}, {"top_k": 50}])
def test_a_mask_comes_before_every_filter_and_bias(draw, options):
    logits, allowed = random_logits(300, 3), [3, 8, 299]
    mask = np.packbits(np.isin(np.arange(320), allowed), bitorder="little").tobytes()
    sampling = Sampling(logit_bias={5: 100}, **options)
    draws = [Draw(Sampler(sampling, [0]), mask=mask if row else None) for row in range(50)]
    free, *masked = (each.token for each in draw(np.tile(logits, (50, 1)), draws))
    assert free == 5
    assert max(allowed, key=logits.item) in set(masked) <= set(allowed)


def test_the_logprobs_that_are_asked_for_come_back_in_order(draw):
    logits = np.random.default_rng(0).normal(0, 3, (4, 300)).astype(np.float32)
    logits[1, 5] = np.nan
    asked = [[7, 3, 7], [1], [], [299]]
    first, broken, plain, last = draw(logits, [Draw(token=0, asked=each) for each in asked])
    expected = torch.tensor(logits).log_softmax(-1)
    assert first.asked == pytest.approx(expected[0, [7, 3, 7]].tolist(), abs=1e-4)
    assert last.asked == pytest.approx([expected[3, 299].item()], abs=1e-4)
    assert (broken, list(plain.asked)) == (None, [])


@pytest.mark.parametrize("spread", [0.1, 4])
@pytest.mark.parametrize("as_kernel", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_top_p_picks_what_a_full_sort_would_with_the_same_noise(spread, as_kernel):
    if as_kernel:
        pytest.importorskip("triton")
    torch.manual_seed(0)
    top_p = torch.tensor([0, 0.01, 0.3, 0.6, 0.95], dtype=torch.float64).repeat(2)[:, None]
    weights = (spread * torch.randn(len(top_p), 9000)).softmax(-1)
    keys = weights / torch.empty_like(weights).exponential_()
    ordered = weights.double().sort(descending=True).values
    lightest = ordered.gather(1, (ordered.cumsum(-1) < top_p).sum(-1, keepdim=True))
    expected = (keys * (weights >= lightest)).argmax(-1)
    search = checked_search(DEVICE) if as_kernel else within_top_p
    actual = search(*(each.to(DEVICE) for each in (weights, keys, top_p[:, 0].float())))
    assert actual.tolist() == expected.tolist() != keys.argmax(-1).tolist()


def test_top_p_sorts_nothing():
    draws = [Draw(Sampler(Sampling(top_p=0.5), [0]))]
    with patch.object(torch.Tensor, "sort") as sort, patch.object(torch.Tensor, "topk") as topk:
        [drawn] = draw_on_device(torch.tensor([[0.0, 9, 1]], device=DEVICE), draws)
    assert (drawn.token, sort.called, topk.called) == (1, False, False)

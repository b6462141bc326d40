"""Recurrent layers, sinks, experts, windows with a pool of their own, and wrapped models."""

import copy
from functools import partial

import pytest

from tests.support import tiny
from tests.support.torch_models import (
    DEVICE,
    RECURRENT,
    SPARSE,
    WRAPPED,
    logprob_error,
    model_of,
    runtime_of,
    worst_error,
)

pytestmark = pytest.mark.heavy


def pair(name, **options):
    """A runtime, and transformers' logits for the same weights."""
    model = model_of(name)
    runtime = runtime_of(copy.deepcopy(model).to(DEVICE), capacity=300, windows=290, **options)
    return runtime, partial(tiny.reference_logits, model)


@pytest.mark.parametrize("name", [*RECURRENT, *SPARSE, *WRAPPED])
def test_logprobs_match_transformers(name):
    assert worst_error(*pair(name), 150, logprob_error) < 1e-3

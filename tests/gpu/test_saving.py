import copy

import pytest
import torch

from backends.engine.runtime import Chunk
from tests.support import tiny
from tests.support.torch_models import DEVICE, runtime_of


@pytest.mark.heavy
def test_the_kernels_attend_to_tokens_that_were_restored(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("backends.pytorch.triton_method._ENOUGH_PROGRAMS", 1)
    model = tiny.random_model("qwen3", head_dim=32).to(DEVICE)
    first, second = (runtime_of(copy.deepcopy(model), path) for path in ("sdpa", "triton"))
    first.forward([Chunk(0, 0, list(range(10, 30)), 1)])
    saved = first.save_tokens(0, 0, 20)
    # So that the cells are not those at which the kernels' table starts out.
    second.restore_tokens(2, 0, 5, saved)
    second.restore_tokens(1, 0, 8, saved)
    second.restore_tokens(1, 8, 20, saved)
    expected, actual = first.forward([Chunk(0, 20, [7], 1)]), second.forward([Chunk(1, 20, [7], 1)])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)

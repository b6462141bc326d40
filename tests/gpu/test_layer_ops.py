from types import SimpleNamespace

import pytest
import torch

from backends.pytorch.layer_ops import LayerOps, Norm
from backends.pytorch.linear import Projection
from backends.pytorch.pool import Pool
from tests.support.torch_models import DEVICE

pytest.importorskip("triton")
from backends.pytorch.triton_ops import TritonOps

pytestmark = pytest.mark.heavy
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3}
if DEVICE.type == "cuda":
    TOLERANCES[torch.bfloat16] = 2e-2


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request, monkeypatch):
    # Triton cannot read oneDNN's layout.
    monkeypatch.setattr("backends.pytorch.linear._suits_onednn", lambda _: False)
    torch.manual_seed(0)
    with torch.inference_mode():
        yield request.param


def random(dtype, *shape):
    return torch.randn(shape).to(DEVICE, dtype)


def norm(dtype, size):
    return Norm(SimpleNamespace(weight=random(dtype, size), variance_epsilon=0.1))


def assert_close(actual, expected, slack=0):
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    assert error < TOLERANCES[actual.dtype] + slack


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(2500, 22, True), (48, 64, False)])
def test_projections_match_torch(dtype, tokens, inputs, outputs, bias):
    projection = Projection({"only": torch.nn.Linear(inputs, outputs, bias, DEVICE, dtype)})
    hidden, scales = random(dtype, tokens, inputs), norm(dtype, inputs)
    residual, results = random(dtype, tokens, outputs), []
    for ops in (TritonOps(None), LayerOps(None)):
        added = residual.clone()
        ops.add_projected(added, hidden, projection)
        plain, gated = (
            each(hidden, scales, projection) for each in (ops.project, ops.project_gated)
        )
        results.append([added, plain, gated])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(("heads", "kv_heads", "size", "norms"), [(9, 3, 24, 2), (4, 2, 64, 0)])
@pytest.mark.parametrize("kind", ["auto", "float16", "mixed", "int8", "fp8"])
def test_rotating_and_storing_matches_torch(dtype, kind, heads, kv_heads, size, norms):
    qkv = random(dtype, 3, heads + 2 * kv_heads, size)
    turns = random(dtype, 1, 3, size // 2).repeat(1, 1, 2)
    scales, cells = (
        [norm(dtype, size) for _ in range(norms)],
        torch.tensor([5, 0, 2], device=DEVICE),
    )
    every_cell, earlier = torch.arange(7, device=DEVICE), random(dtype, 7, 2 * kv_heads, size)
    results = []
    for ops in (TritonOps(cells), LayerOps(cells)):
        pool = Pool((7, kv_heads, size), dtype, DEVICE, kind)
        LayerOps(every_cell).store(pool, earlier)
        query = ops.rotate_and_store(qkv.clone(), scales, (turns.cos(), turns.sin()), pool)
        results.append([query, *pool.read(every_cell, dtype)])
    for actual, expected in zip(*results, strict=True):
        # A last bit of difference may round to the next step of int8.
        assert_close(actual, expected, {"auto": 0, "fp8": 2e-2}.get(kind, 3e-3))


@pytest.mark.parametrize("kind", [TritonOps, LayerOps])
def test_an_fp8_cache_cuts_large_numbers_down_to_its_largest(dtype, kind):
    cells, pool = torch.tensor([0], device=DEVICE), Pool((1, 1, 16), dtype, DEVICE, "fp8")
    qkv, turns = random(dtype, 1, 3, 16).sign() * 5000, torch.zeros(1, 1, 16).to(DEVICE, dtype)
    kind(cells).rotate_and_store(qkv.clone(), [], (turns.cos(), turns.sin()), pool)
    assert torch.equal(torch.cat(pool.read(cells, dtype), 1), qkv[:, 1:].sign() * 448)
    assert pool.size_bytes == 2 * 16

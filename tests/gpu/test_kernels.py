import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from backends.pytorch.attention import Layer
from backends.pytorch.layer_ops import LayerOps
from backends.pytorch.pool import Pool
from backends.pytorch.sdpa import SDPAMethod, Span
from tests.support.torch_models import DEVICE

pytest.importorskip("triton")
from backends.pytorch import triton_method

LAYERS = {
    "grouped": Layer(4, 2, 32, 0.2),
    "three-to-a-group": Layer(3, 1, 64, 0.125),
    "ungrouped-odd-size": Layer(2, 2, 24, 0.3),
    "window": Layer(4, 1, 16, 0.25, window=70),
    "sinks": Layer(4, 2, 16, 0.25, window=70, sinks=torch.tensor([-1.0, 0, 2, 5], device=DEVICE)),
    "narrow-window-softcap": Layer(2, 1, 16, 1.0, window=3, softcap=1.5),
}
# Each sequence's cached tokens and new tokens: decodes, a first prefill, and later ones.
SHAPES = [(150, 1), (0, 37), (0, 1), (130, 20), (64, 1), (63, 2)]
# The interpreter computes with numpy, which has no bfloat16.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")
# No splits stands for the SDPA path.
VARIANTS = [
    *((splits, dtype, "auto") for splits in (None, 4) for dtype in DTYPES),
    (1, DTYPES[0], "int8"),
    (None, DTYPES[0], "mixed"),
    (4, DTYPES[-1], "mixed"),
    (16, DTYPES[-1], "int8"),
]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}


def scenario(layer, dtype):
    """Scattered cells, two sequences that share a prefix, and NaN in every unused cell."""
    torch.manual_seed(0)
    free, spans, first = np.random.default_rng(0).permutation(600), [], 0
    for cached, new in SHAPES:
        cells, free = free[: cached + new], free[cached + new :]
        spans.append(Span(first, new, cells))
        first += new
    spans[3].cells[:130] = spans[0].cells[:130]
    pool = torch.full((600, 2 * layer.kv_heads, layer.head_size), torch.nan)
    used = np.unique(np.concatenate([span.cells for span in spans]))
    pool[used] = torch.randn(pool[used].shape)
    # A slice of a wider tensor, as a fused layer gives it.
    query = torch.randn(first, layer.heads + 2, layer.head_size).to(DEVICE, dtype)[:, :-2]
    return spans, query, pool.to(DEVICE, dtype)


def one_token_at_a_time(layer, spans, query, pool):
    rows = []
    for span in spans:
        for end, token in enumerate(span.tokens, len(span.cells) - span.count + 1):
            held = pool[span.cells[:end][-(layer.window or end) :]].float().transpose(0, 1)
            keys, values = held.repeat_interleave(layer.heads // layer.kv_heads, 0).chunk(2)
            own = query[token, :, None].float()
            if layer.softcap:
                scores = torch.tanh(own @ keys.mT * layer.scale / layer.softcap) * layer.softcap
                rows.append(scores.softmax(-1) @ values)
            elif layer.sinks is not None:
                scores = torch.cat([own @ keys.mT * layer.scale, layer.sinks[:, None, None]], -1)
                rows.append(scores.softmax(-1)[..., :-1] @ values)
            else:
                rows.append(scaled_dot_product_attention(own, keys, values, scale=layer.scale))
    return torch.stack(rows)[:, :, 0]


def kernel_method(layer, spans):
    table, slots, positions = torch.zeros((len(spans), 200), dtype=torch.int32), [], []
    for slot, span in enumerate(spans):
        table[slot, : len(span.cells)] = torch.from_numpy(span.cells)
        slots += [slot] * span.count
        positions += range(len(span.cells) - span.count, len(span.cells))
    size = triton_method.block_tokens([layer])
    blocks = triton_method.lay_out([span.count for span in spans], size)
    arrays = [torch.tensor(each, device=DEVICE) for each in (slots, positions, *blocks)]
    return triton_method.TritonMethod(table.to(DEVICE), *arrays, size)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("splits", "dtype", "kind"),
    [pytest.param(*each, marks=pytest.mark.heavy if each[0] else ()) for each in VARIANTS],
    ids=str,
)
def test_attention_over_the_pool_matches_sdpa_per_token(name, dtype, splits, kind, monkeypatch):
    layer = LAYERS[name]
    spans, query, given = scenario(layer, dtype)
    pool = Pool((600, layer.kv_heads, layer.head_size), dtype, DEVICE, kind)
    LayerOps(cells := torch.arange(600, device=DEVICE)).store(pool, given)
    held = torch.cat(pool.read(cells, torch.float32), 1)
    assert (held - given).nan_to_num().abs().max() <= (0 if kind == "auto" else 0.02)
    monkeypatch.setattr(triton_method, "splits_for", lambda *_: splits)
    method = kernel_method(layer, spans) if splits else SDPAMethod(spans)
    error = method(layer, query, pool).float() - one_token_at_a_time(layer, spans, query, held)
    assert error.abs().max() < TOLERANCES[dtype]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.heavy
def test_the_kernels_compile_ahead_of_time(capability, tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", str(capability)]
    output = subprocess.check_output(
        command, env=variables, cwd=Path(__file__).parents[2], text=True
    )
    sizes = [tuple(map(int, line.split())) for line in output.splitlines()]
    assert len(sizes) == {80: 21, 90: 29}[capability]
    # 99 KB is the shared memory of the smallest GPUs of these generations.
    assert all(binary > 0 and shared <= 99 * 1024 for binary, shared in sizes)

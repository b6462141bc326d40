"""Our CPU kernels give what transformers, ggml's own kernels and plain arithmetic give."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

from backends.engine.runtime import Chunk
from backends.llamacpp import loader
from backends.llamacpp.library import kernels
from backends.spec import ModelSpec
from tests.support import ggml, tiny
from tests.support.kernels import require_kernels

TOKENS = np.random.default_rng(0).integers(10, 300, 400).tolist()


@pytest.fixture(autouse=True)
def _loaded():
    require_kernels()


@pytest.fixture(params=kernels.usable)
def instructions(request):
    with kernels.limited_to(request.param):
        yield


def mixed_passes(runtime):
    """A long prompt, forks of unlike lengths beside a stranger, and then a step of each."""
    for slot in range(4):
        runtime.truncate(slot, 0)
    runtime.forward([Chunk(0, 0, TOKENS[:150], 0)])
    runtime.fork(0, 1, 70)
    runtime.fork(0, 2, 129)
    texts = [TOKENS[:152], TOKENS[:70] + TOKENS[200:206], TOKENS[:129] + TOKENS[300:367]]
    texts.append(TOKENS[390:])
    starts = [150, 70, 129, 0]
    chunks = [Chunk(slot, starts[slot], texts[slot][starts[slot] : -1], 1) for slot in range(4)]
    first = runtime.forward(chunks).copy()
    last = runtime.forward([Chunk(s, len(text) - 1, text[-1:], 1) for s, text in enumerate(texts)])
    return texts, np.stack([first, last], axis=1)


@pytest.mark.parametrize(
    ("heads", "shared", "threads"), [(2, 2, 1), (6, 2, 2), (4, 1, 3), (7, 1, 2)]
)
def test_attention_gives_the_logits_of_transformers(tmp_path, heads, shared, threads):
    shape = {"num_attention_heads": heads, "num_key_value_heads": shared, "head_dim": 64}
    model, _ = tiny.save_model(tmp_path / "model", "qwen3", **shape)
    spec = ModelSpec(source=str(tmp_path / "model"), quantize="f32", threads=threads)
    runtime = loader.load(spec, tmp_path).runtime
    texts, ours = mixed_passes(runtime)
    expected = np.stack([tiny.reference_logits(model, text)[-2:] for text in texts])
    assert np.abs(ours - expected).max() < 0.01 * expected.std()
    kernels.switch(False)
    try:
        # They round otherwise, which shows that ours did run.
        assert 0 < np.abs(mixed_passes(runtime)[1] - ours).max() < 0.01 * expected.std()
    finally:
        kernels.switch(True)


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 33, 64, 75])
@pytest.mark.parametrize(("rows", "width", "threads"), [(4, 32, 3), (44, 576, 2), (8, 2112, 1)])
def test_products_are_those_of_the_dequantised_values(tokens, rows, width, threads):
    random = np.random.default_rng(tokens)
    weights, inputs = (
        quants.quantize(random.normal(size=(count, width)).astype(np.float32), Type.Q8_0)
        for count in (rows, tokens)
    )
    # Rows of the output are further apart than they are long, and the gap must stay as it is.
    output, blocks = np.full((tokens, rows + 3), 7, np.float32), ctypes.c_int64(width // 32)
    a, b, c = (ctypes.c_void_p(each.ctypes.data) for each in (weights, inputs, output))
    m, n, step = map(ctypes.c_int64, (rows, tokens, rows + 3))
    multiply, types = ctypes.CDLL(None).llamafile_sgemm, map(int, (Type.Q8_0, Type.Q8_0, Type.F32))
    arguments = m, n, blocks, a, blocks, b, blocks, c, step, *types
    for thread in range(threads):
        multiply((ctypes.c_int * 2)(thread, threads), *arguments)
    expected = quants.dequantize(inputs, Type.Q8_0) @ quants.dequantize(weights, Type.Q8_0).T
    np.testing.assert_allclose(output[:, :rows], expected, atol=1e-3)
    assert (output[:, rows:] == 7).all()


def k_weights(kind, rows, width, random):
    """Random blocks, but that the first two rows have every bit clear or set: the largest sums."""
    size = GGML_QUANT_SIZES[kind][1]
    blocks = random.integers(0, 256, (rows, width // 256, size), np.uint8)
    blocks[0], blocks[1] = 0, 255
    scales = blocks[..., :4] if kind == Type.Q4_K else blocks[..., -2:]
    scales.view(np.float16)[:] = random.normal(size=scales.view(np.float16).shape) / 100
    return blocks.reshape(rows, -1)


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q6_K])
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 7, 32, 45])
@pytest.mark.parametrize(("rows", "width", "threads"), [(16, 256, 3), (80, 768, 2), (24, 512, 2)])
def test_so_are_those_of_k_quants(kind, tokens, rows, width, threads):
    random = np.random.default_rng(tokens)
    weights = k_weights(kind, rows, width, random)
    # Each block spans the range of a byte, so quantising it loses nothing.
    inputs = random.integers(-127, 128, (tokens, width // 256, 256)).astype(np.float32)
    inputs[..., 0], inputs[-1, 0], inputs[0, -1] = 127, -127, 127
    inputs = (inputs * random.random((tokens, width // 256, 1), np.float32)).reshape(tokens, -1)
    inputs[1:2, :256] = 0
    expected = inputs.astype(float) @ quants.dequantize(weights, kind).T
    repacked = kind == Type.Q4_K
    products = ggml.multiply(weights, kind, inputs, threads, repacked)
    np.testing.assert_allclose(products, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q6_K])
def test_k_quants_do_reach_our_kernels(kind):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(9, 1024)).astype(np.float32)
    arguments = k_weights(kind, 64, 1024, random), kind, inputs, 1, kind == Type.Q4_K
    ours = ggml.multiply(*arguments)
    kernels.switch(False)
    try:
        # They round otherwise.
        assert 0 < np.abs(ggml.multiply(*arguments) - ours).max() < 1e-3 * np.abs(ours).max()
    finally:
        kernels.switch(True)


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("HEARTHGATE_KERNELS", "OFF", "turns them off"),
        ("PATH", "", "need a C compiler"),
        ("XDG_CACHE_HOME", "/dev/null/cache", "Not a directory"),
    ],
)
def test_without_them_ggml_still_loads(tmp_path, monkeypatch, variable, value, cause):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(variable, value)
    code = "from backends.llamacpp.library import *; print(device(), kernels.obstacle)"
    said = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert said.startswith("cpu ")
    assert cause in said


def test_one_sequences_infinite_values_do_not_reach_its_neighbour(tmp_path):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    model, _ = tiny.save_model(tmp_path / "model", "llama", **shape)
    model.model.embed_tokens.weight.data[9] = float("nan")
    model.save_pretrained(tmp_path / "model", max_shard_size="200KB")
    runtime = loader.load(
        ModelSpec(source=str(tmp_path / "model"), quantize="f32"), tmp_path
    ).runtime
    logits = runtime.forward([Chunk(0, 0, [9], 1), Chunk(1, 0, TOKENS[:4], 1)])
    assert np.isfinite(logits).all(axis=1).tolist() == [False, True]

"""Checkpoints that each format's library wrote: see tests/support/write_quantized.py."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from backends.engine.runtime import Chunk
from backends.pytorch import preparation
from backends.pytorch.fusion import FusedLayer
from backends.pytorch.quantized.layers import quantized_layers
from backends.pytorch.quantized.matrix import Matrix, stack
from backends.pytorch.weights import load_weights
from tests.support.torch_models import DEVICE, runtime_of
from tests.support.write_quantized import FOLDER, TOKENS, WRITERS

pytestmark = pytest.mark.heavy
SPEC = SimpleNamespace(
    trust_remote_code=False, tensor_parallel=1, parsed_source=SimpleNamespace(quant=None)
)
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16


@pytest.fixture
def products(monkeypatch):
    torch.manual_seed(0)
    products = pytest.importorskip("backends.pytorch.quantized.products")
    # So that these small matrices are unpacked in several parts.
    monkeypatch.setattr(products, "_UNPACKED", 32 * 160)
    if DEVICE.type == "cpu":
        # The interpreter's time goes by the number of programs.
        monkeypatch.setattr(products, "_STREAMED_ROWS", 32)
        monkeypatch.setattr("backends.pytorch.triton_method._ENOUGH_PROGRAMS", 1)
        monkeypatch.setattr("backends.pytorch.triton_ops.row_tile", _wide_tile)
    return products


def _wide_tile(inputs):
    return {"ROWS": 64, "COLUMNS": 64}


def load(name):
    kind = transformers.AutoModelForCausalLM
    return load_weights(SPEC, FOLDER / name, kind, DEVICE, torch.float32, "eager")


def error_of(runtime, name):
    """Of a prompt, and then of a token by itself."""
    rows = runtime.forward([Chunk(0, 0, TOKENS[:-1], len(TOKENS) - 1)]).clone()
    rows = torch.cat([rows, runtime.forward([Chunk(0, len(TOKENS) - 1, TOKENS[-1:], 1)])])
    expected = np.load(FOLDER / name / "logits.npy")
    return np.abs(rows.cpu().numpy() - expected).max() / expected.std()


@pytest.mark.parametrize("name", WRITERS)
def test_logits_are_those_of_the_library_that_wrote_it(name):
    model = load(name)
    runtime = runtime_of(model)
    assert error_of(runtime, name) < 1e-3
    layers = quantized_layers(model).values()
    # Seven projections, or four once fused. gpt-oss has only its experts'.
    assert len(layers) >= (2 if name == "mxfp4" else 4)
    assert all(layer.matrix.codes.itemsize == 1 for layer in layers)
    is_family = model.config.model_type in ("llama", "qwen2", "qwen3")
    assert isinstance(model.model.layers[0], FusedLayer) == is_family


@pytest.mark.parametrize("name", WRITERS if DEVICE.type == "cuda" else ["gptq-reordered", "mxfp4"])
def test_the_fast_path_has_those_logits_too(products, name):
    model = load(name)
    assert error_of(runtime_of(model, "graphs"), name) < 1e-3
    assert all(type(each.method) is products.Kernels for each in quantized_layers(model).values())


def test_a_wrong_kernel_is_caught_at_load(products, monkeypatch, caplog):
    right = products.tile
    monkeypatch.setattr(products, "tile", lambda *arguments: right(*arguments) | {"GROUP": 96})
    model = load("awq")
    runtime = runtime_of(model)
    assert preparation.choose_path(runtime, model, 24) == "sdpa"
    assert "quantised product" in caplog.text
    assert error_of(runtime, "awq") < 1e-3


def random_matrix(kind, outputs, inputs, group, zeros=False, order=False, **options):
    codes = torch.randint(256, (outputs, inputs // (2 if kind.endswith("4") else 1)))
    groups = (outputs, -(-inputs // group))
    codes, scales = codes.to(torch.uint8), 0.01 + 0.01 * torch.rand(groups)
    if kind == "fp8":
        codes = codes.masked_fill(codes & 127 == 127, 1).view(torch.float8_e4m3fn)
    if kind == "mxfp4":
        scales = torch.randint(120, 126, groups, dtype=torch.uint8)
    held = {
        "codes": codes.view(torch.int8) if kind == "int8" else codes,
        "scales": scales,
        "zeros": torch.randint(16, groups, dtype=torch.int8) if zeros else None,
        "table": torch.linspace(-1, 1, 16) ** 3 if kind == "table4" else None,
        "order": torch.randperm(inputs).int() if order else None,
    }
    held = {name: each.to(DEVICE) for name, each in held.items() if each is not None}
    return Matrix(kind, group=group, **held, **options)


def assert_close(actual, expected, tolerance=None):
    tolerance = tolerance or {torch.float32: 1e-5, torch.float16: 2e-3}.get(actual.dtype, 1e-2)
    assert (actual.float() - expected.float()).norm() < tolerance * expected.float().norm()


FORMS = pytest.mark.parametrize(
    ("kind", "group", "options"),
    [
        ("fp8", 160, {}),
        ("fp8", 128, {}),
        ("int8", 32, {"zeros": True}),
        ("int4", 32, {}),
        ("int4", 64, {"zeros": True, "order": True}),
        ("table4", 16, {}),
        ("mxfp4", 32, {}),
    ],
)


@FORMS
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_each_route_of_a_product_matches_the_unpacked_matrix(products, kind, group, options, dtype):
    matrix = random_matrix(kind, 38, 160, group, **options)
    inputs = torch.randn(products.FEW_ROWS + 1, 160).to(DEVICE, dtype)
    expected = inputs.float() @ matrix.dense(torch.float32).T
    for count in (1, 3, 70, len(inputs)):
        assert_close(products.Kernels(matrix).product(inputs[:count]), expected[:count])


@FORMS
def test_experts_get_their_own_rows(products, kind, group, options):
    matrices = [random_matrix(kind, 38, 160, group, **options) for _ in range(5)]
    experts = torch.tensor([0] + [2] * 16 + [3] * 18, device=DEVICE)
    inputs = torch.randn(len(experts), 160, device=DEVICE)
    dense = torch.stack([each.dense(torch.float32) for each in matrices])
    expected = (dense[experts] @ inputs[:, :, None])[:, :, 0]
    for method in (stack(matrices), products.Kernels(stack(matrices))):
        assert_close(method.grouped_product(inputs, experts), expected)


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_a_long_row_is_normed_gated_and_added(products, kind):
    matrix = random_matrix(kind, 10, 4224, 128, order=kind == "int4")
    row, norm, bias, before = (torch.randn(n, device=DEVICE) for n in (4224, 4224, 10, 5))
    norm /= 10
    gate, up = (matrix.dense(row.dtype) @ torch.rms_norm(row, [4224], norm, 0.1) + bias).chunk(2)
    output = before[None].clone()
    products.Kernels(matrix).project_row(row[None], output, bias, norm, 0.1, gated=True, adds=True)
    assert_close(output[0], before + gate * gate.sigmoid() * up, 1e-4)


@pytest.mark.parametrize("has_instructions", [True, False])
def test_every_fp8_number_is_read_exactly(products, has_instructions, monkeypatch):
    if has_instructions and not products.has_fp8(DEVICE):
        pytest.skip("this GPU has no FP8")
    monkeypatch.setattr(products, "has_fp8", lambda _: has_instructions)
    numbers = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    codes = numbers[numbers & 127 != 127, None].repeat(1, 32).view(torch.float8_e4m3fn)
    matrix = Matrix("fp8", codes, torch.ones((254, 1), device=DEVICE), 32)
    actual = products.Kernels(matrix).product(torch.eye(32, device=DEVICE)[:2])
    assert torch.equal(actual[0], codes[:, 0].float())


def test_many_rows_are_multiplied_in_fp8(products):
    if not products.has_fp8(DEVICE):
        pytest.skip("this GPU has no FP8")
    matrix = random_matrix("fp8", 48, 160, 160, rounds_inputs=True)
    inputs = torch.randn(products.FEW_ROWS + 1, 160).to(DEVICE, HALF)
    inputs[3], inputs[4] = 0, inputs[4] / 100
    actual = products.Kernels(matrix, rounds_inputs=True).product(inputs).float()
    expected = matrix.product(inputs.float())
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-9)
    assert errors.mean() > 0.01
    assert errors.max() < 0.05
    [checked] = products.checked_kernels([matrix], HALF)
    assert torch.equal(checked.product(inputs).float(), actual)

"""Each kernel for matrix products agrees with ggml's own and with plain arithmetic."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

from backends.llamacpp.library import kernels
from benchmarks.ggml_products import Products
from benchmarks.random_blocks import FLOATS, TYPES, random_rows
from tests.support.kernels import require_kernels

every_type = pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)


@pytest.fixture(autouse=True, scope="module")
def _loaded():
    require_kernels()


def width_of(kind, blocks):
    return blocks * max(32, GGML_QUANT_SIZES[kind][0])


def results(weights, kind, width, batches, buffer_type="CPU_PACKED", threads=1):
    """For each batch, those of every instruction set, each of which must have run a kernel."""
    with Products(weights, kind, width, buffer_type) as products:
        for batch in batches:
            products.prepare(*batch)
            found = {}
            for instructions in kernels.usable:
                before = kernels.calls()
                with kernels.limited_to(instructions):
                    products.compute(threads)
                [(_, used)] = kernels.calls() - before
                found[used] = products.result()
            yield found


def ggmls(weights, kind, width, batch):
    with Products(weights, kind, width, "CPU") as products, kernels.limited_to("off"):
        products.prepare(*batch)
        products.compute(1)
        return products.result()


def check(weights, kind, width, batches, **how):
    values = quants.dequantize(weights, kind)
    for batch, found in zip(batches, results(weights, kind, width, batches, **how), strict=True):
        if len(batch) == 1:
            exact = batch[0] @ values.T
        else:
            exact = (values[batch[1]] @ batch[0][..., None])[..., 0] * (batch[1] >= 0)[..., None]
        theirs, size = ggmls(weights, kind, width, batch), np.sqrt(np.mean(exact**2))
        for instructions, ours in found.items():
            # Tokens are rounded to bytes, or with AMX to bfloat16.
            error = 0.003 if instructions == "amx" else 1e-5 if kind in FLOATS else 0.01
            assert np.abs(ours - exact).max() < 7 * error * size, (instructions, ours.shape)
            assert np.sqrt(np.mean((ours - theirs) ** 2)) < 0.02 * size


def tokens(random, *shape):
    return random.standard_normal(shape, np.float32)


@every_type
def test_any_number_of_tokens(kind):
    random, width = np.random.default_rng(0), width_of(kind, 3)
    batches = [(tokens(random, count, width),) for count in (1, 2, 3, 4, 5, 7, 15, 16, 17, 33, 49)]
    check(random_rows(kind, 45, width, random), kind, width, batches)


@pytest.mark.heavy
@every_type
@pytest.mark.parametrize("buffer_type", ["CPU_PACKED", "CPU"])
@pytest.mark.parametrize(("rows", "threads"), [(7, 3), (97, 2)])
def test_more_tokens_and_longer_rows_than_a_panel_holds(kind, buffer_type, rows, threads):
    random, width = np.random.default_rng(rows), 4608 + width_of(kind, 1)
    batches = [(tokens(random, *shape, width),) for shape in ((64,), (256,), (3, 91))]
    weights = random_rows(kind, rows, width, random)
    check(weights, kind, width, batches, buffer_type=buffer_type, threads=threads)


@pytest.mark.parametrize("kind", FLOATS)
@pytest.mark.parametrize("width", [5, 76, 4304])
def test_rows_of_floats_that_end_within_a_part(kind, width):
    random = np.random.default_rng(width)
    weights = random_rows(kind, 33, width, random)
    check(weights, kind, width, [(tokens(random, 35, width),)], buffer_type="CPU")


@every_type
@pytest.mark.parametrize("inputs", [1, 2], ids=["shared", "each its own"])
def test_experts(kind, inputs):
    random, width = np.random.default_rng(inputs), width_of(kind, 1)
    weights = random_rows(kind, 5 * 40, width, random).reshape(5, 40, -1)
    batches = []
    for count in (1, 6, 70):
        # Expert 1 has every token, 4 has none, and -1 is no expert.
        chosen = np.stack([np.ones(count), random.choice([-1, 0, 2, 3], count)], 1, dtype=float)
        batches.append((tokens(random, count, inputs, width), chosen.astype(np.int32)))
    check(weights, kind, width, batches)


@pytest.mark.parametrize("kind", [each for each in TYPES if each not in FLOATS])
def test_the_largest_sums_do_not_overflow(kind):
    """Every value of a row is the same, whichever it is, and so is every value of a token."""
    width, random = width_of(kind, 1), np.random.default_rng(0)
    weights = random_rows(kind, 256, width, random)
    scales = {Type.MXFP4: slice(1), Type.Q3_K: slice(-2, None), Type.Q6_K: slice(-2, None)}
    has_two = kind in (Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K)
    kept = scales.get(kind, slice(4 if has_two else 2))
    same = np.repeat(np.arange(256, dtype=np.uint8)[:, None], weights.shape[1], 1)
    same[:, kept] = weights[:, kept]
    patterns = [[1], [-1], [1, 0], [1, -1], [1, 1, 0, 0], [1, 1] + [0] * 30, [0]]
    inputs = np.array([np.resize(each, width) for each in patterns * 3], np.float32)
    values = quants.dequantize(same, kind)
    # Rounding moves all of a token's values alike, by up to a part in 60.
    allowed = np.abs(inputs) @ np.abs(values).max(1, keepdims=True).repeat(width, 1).T / 50 + 1e-3
    for found in results(same, kind, width, [(inputs,), (inputs[:1],)]):
        for ours in found.values():
            assert (np.abs(ours - (inputs @ values.T)[: len(ours)]) < allowed[: len(ours)]).all()


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q8_0, Type.F16])
def test_a_token_that_is_not_finite_spoils_no_other(kind):
    random = np.random.default_rng(0)
    weights, inputs = random_rows(kind, 32, 256, random), tokens(random, 40, 256)
    inputs[3, 5], inputs[39] = np.inf, np.nan
    [found] = results(weights, kind, 256, [(inputs,)])
    for ours in found.values():
        assert np.flatnonzero(~np.isfinite(ours).all(1)).tolist() == [3, 39]


def test_a_batch_runs_with_each_of_the_processors_instruction_sets():
    random = np.random.default_rng(0)
    weights, batch = random_rows(Type.Q4_0, 32, 32, random), (tokens(random, 64, 32),)
    assert [tuple(each) for each in results(weights, Type.Q4_0, 32, [batch])] == [kernels.usable]

"""Our attention gives what ggml's and plain arithmetic give, with each set of instructions."""

from dataclasses import dataclass

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import quants

from backends.llamacpp.library import kernels
from tests.support.ggml_graphs import Graph, call, with_each
from tests.support.kernels import require_kernels

F16, Q8 = Type.F16, Type.Q8_0
# The largest error, as a share of the largest result. ggml rounds queries to the keys' type.
TOLERANCES = {"off": 0.05, "avx2": 0.002, "avx512": 0.002, "amx": 0.02}


@pytest.fixture(autouse=True)
def _loaded():
    require_kernels()


@dataclass
class Case:
    tokens: int
    columns: int
    size: int = 64
    heads: int = 2
    sharing: int = 3
    value_size: int = 0
    mask: str = "causal"
    sinks: bool = False
    cap: float = 0.0
    # With more than one, each has its own list of places in the cache.
    slices: int = 1
    threads: int = 2


CASES = {
    "one token": Case(1, 37),
    "one deep token": Case(1, 1100, 128, sharing=4, threads=3),
    "seven heads to a key": Case(1, 700, 96, heads=1, sharing=7),
    "guesses": Case(5, 600, 256, heads=1, sharing=2),
    "streams": Case(1, 300, slices=9, sharing=1),
    "two deep streams": Case(2, 600, slices=2, heads=1),
    "a prompt": Case(75, 75, threads=3),
    "several blocks": Case(201, 333, 32, heads=1, threads=1),
    "a deep prompt": Case(23, 1101, 128),
    "prompts with places": Case(21, 1030, slices=2),
    "a window": Case(50, 1200, 256, heads=1, mask="window"),
    "mixed sequences": Case(70, 1050, mask="sequences", sharing=1),
    "a bias": Case(33, 1027, mask="bias", sharing=1),
    "sinks": Case(40, 1040, sinks=True),
    "sinks and one token": Case(1, 900, sinks=True, sharing=8),
    "a cap": Case(40, 1040, cap=5.0),
    "a cap and one token": Case(1, 900, cap=5.0),
    "latent heads": Case(1, 1025, 576, heads=1, sharing=16, value_size=512, threads=1),
    "more threads than heads": Case(2, 2100, 32, heads=1, sinks=True, threads=16),
    "more threads than strips": Case(15, 140, 32, threads=16),
    "no mask": Case(45, 1029, mask="none", sharing=1),
    "no mask and one token": Case(1, 600, mask="none"),
}
TOWERS = {
    "SigLIP": Case(81, 1089, 72, mask="none", sharing=1),
    "windows": Case(70, 70, 80, mask="window", sharing=1),
}


def visible(case, random):
    """What is added to the scores, by slice, token and column."""
    column, own = np.arange(case.columns), np.arange(case.columns - case.tokens, case.columns)
    behind = own[:, None] - column
    is_open = {
        "causal": behind >= 0,
        "window": (behind >= 0) & (behind < 40),
        # Half of the tokens are of one sequence, and each of the others has its own.
        "sequences": np.minimum(np.arange(case.tokens), 35)[:, None] == np.minimum(column % 99, 35),
    }.get(case.mask, behind == behind)
    bias = random.normal(size=behind.shape) * (case.mask == "bias")
    return np.stack([np.where(is_open, bias, -np.inf)] * case.slices).astype(np.float16)


def attention(case, kinds, spoil=lambda keys, values, mask: None):
    """A function that runs the case, and the exact result."""
    random, graph = np.random.default_rng(0), Graph(24)
    shape = case.slices, case.tokens, case.heads * case.sharing, case.size
    queries, scale = random.standard_normal(shape, np.float32) * 2, case.size**-0.5
    sizes = case.size, case.value_size or case.size
    cache = [random.standard_normal((case.columns, case.heads, n), np.float32) for n in sizes]
    mask, sinks = visible(case, random), random.normal(4, 2, shape[2]).astype(np.float32)
    spoil(*cache, mask)
    places = np.stack([np.arange(case.columns, dtype=np.int32)] * case.slices)
    sources = graph.tensor(queries), *map(graph.tensor, cache, kinds)
    sources = [graph("permute", each, 0, 2, 1, 3) for each in sources]
    sources.append(None if case.mask == "none" else graph.tensor(mask[:, None]))
    if case.slices == 1:
        node = graph("flash_attn_ext", *sources, scale, 0.0, case.cap)
    else:
        places = np.where(random.random(places.shape) < 0.9, random.permuted(places, axis=1), -1)
        node = graph("flash_attn_ext_rows", *sources, graph.tensor(places), scale, 0.0, case.cap)
    if case.sinks:
        call("flash_attn_ext_add_sinks", node, graph.tensor(sinks))
    keys, values = (
        quants.dequantize(quants.quantize(np.nan_to_num(each, posinf=0), kind), kind)[places]
        .transpose(0, 2, 1, 3)
        .repeat(case.sharing, 1)
        for each, kind in zip(cache, kinds, strict=True)
    )
    scores = queries.transpose(0, 2, 1, 3) @ keys.swapaxes(2, 3) * scale
    scores = case.cap * np.tanh(scores / case.cap) if case.cap else scores
    weights = np.exp(scores + mask[:, None]) * (places >= 0)[:, None, None]
    totals = weights.sum(-1, keepdims=True) + case.sinks * np.exp(sinks)[:, None, None] + 1e-30
    run = graph.runner(node, case.threads)
    return lambda: graph and run(), (weights / totals @ values).transpose(0, 2, 1, 3)


def check(run, expected, rows=...):
    used = set()
    for instructions, result in with_each(run, "attention"):
        error = np.abs(result.reshape(expected.shape) - expected)[rows].max()
        # ggml lets a hidden NaN through.
        if rows is ... or instructions != "off":
            assert error < TOLERANCES[instructions] * np.abs(expected).max(), instructions
        used.add(instructions)
    return used


@pytest.mark.parametrize(
    "kinds", [(F16, F16), *(pytest.param((k, Q8), marks=pytest.mark.heavy) for k in (F16, Q8))]
)
@pytest.mark.parametrize("name", CASES)
def test_attention_is_that_of_the_dequantised_cache(name, kinds):
    check(*attention(CASES[name], kinds))


@pytest.mark.parametrize("name", TOWERS)
def test_vision_towers_have_heads_of_any_multiple_of_eight(name):
    check(*attention(TOWERS[name], (F16, F16)))


def test_a_deep_prompt_reaches_every_set_of_instructions():
    assert check(*attention(CASES["a deep prompt"], (Q8, Q8))) == {"off", *kernels.usable}


@pytest.mark.parametrize("case", [CASES["guesses"], CASES["a deep prompt"], TOWERS["windows"]])
def test_what_a_row_cannot_see_does_not_reach_it(case):
    def spoil(keys, values, mask):
        keys[-1], values[-1] = np.nan, np.inf
        # No row sees this one, and the first row sees none.
        keys[3] = values[3] = np.nan
        mask[..., 3] = mask[:, 0] = -np.inf

    run, expected = attention(case, (F16, F16), spoil)
    check(run, expected, np.s_[:, :-1])
    assert not np.isfinite(run().reshape(expected.shape)[:, -1]).any()

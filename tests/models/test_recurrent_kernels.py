"""Our kernels for recurrent layers and norms give what ggml's do, with each set of instructions."""

import numpy as np
import pytest

from tests.support.ggml_graphs import Graph, with_each
from tests.support.kernels import require_kernels


@pytest.fixture
def graph():
    require_kernels()
    return Graph(16)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check(graph, node, kernel, threads=3):
    (_, expected), *others = with_each(graph.runner(node, threads), kernel)
    assert np.isfinite(expected).mean() > 0.3
    for _, result in others:
        np.testing.assert_allclose(result, expected, atol=1e-5 * np.nanmax(np.abs(expected)))


@pytest.mark.parametrize(
    ("size", "tokens", "sequences", "kept"),
    [(128, 1, 3, 1), (64, 3, 1, 1), (128, 37, 2, 1), (256, 4, 1, 1), (64, 2, 2, 4), (64, 9, 2, 3)],
)
def test_gated_delta_net(graph, size, tokens, sequences, kept):
    queries, keys = normal(2, sequences, tokens, 2, size) / np.float32(size**0.5)
    decays, rates = np.abs(normal(2, sequences, tokens, 4, 1)) / 4
    values, state = normal(sequences, tokens, 4, size), normal(sequences, 4, size, size)
    sources = map(graph.tensor, (queries, keys, values, -decays, rates, state))
    check(graph, graph("gated_delta_net", *sources, kept), "delta_net")


@pytest.mark.parametrize("kernel", ["convolution_inputs", "convolution"])
@pytest.mark.parametrize(("tokens", "sequences"), [(1, 1), (1, 3), (8, 1), (29, 2)])
def test_the_short_convolution(graph, tokens, sequences, kernel):
    new = graph("transpose", graph.tensor(normal(sequences, tokens, 80)))
    node = graph("concat", graph.tensor(normal(sequences, 80, 3)), new, 0)
    if kernel == "convolution":
        node = graph("ssm_conv", node, graph.tensor(normal(80, 4)))
    check(graph, node, kernel)


def test_keeping_the_convolutions_last_inputs(graph):
    inputs = graph.tensor(normal(2, 50, 8))
    last = graph("view_3d", inputs, 3, 50, 2, 4 * 8, 4 * 8 * 50, 4 * 5)
    check(graph, graph("cpy", last, graph.tensor(normal(2, 150))), "convolution_state")


@pytest.mark.parametrize("numbers", [[2], [3, 0, 3, 1]])
def test_fetching_states(graph, numbers):
    node = graph("get_rows", graph.tensor(normal(4, 5003)), graph.tensor(np.int32(numbers)))
    check(graph, node, "states")


@pytest.mark.parametrize("has_weights", [False, True])
def test_rms_norms(graph, has_weights):
    rows = graph("permute", graph.tensor(normal(2, 5, 7, 96)), 0, 2, 1, 3)
    node = graph("rms_norm", rows, 0.1)
    node = graph("mul", node, graph.tensor(normal(96))) if has_weights else node
    check(graph, node, "rms_norm")

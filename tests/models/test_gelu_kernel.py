import numpy as np

from tests.support.ggml_graphs import Graph, with_each
from tests.support.kernels import require_kernels


def test_gelu_is_what_ggml_gives_to_the_precision_of_its_table():
    require_kernels()
    graph, values = Graph(16), np.linspace(-12, 12, 7 * 96, dtype=np.float32)
    values[:3] = -1e4, 1e4, 0
    node = graph("gelu", graph.tensor(values.reshape(7, 96)))
    (_, expected), *others = with_each(graph.runner(node, 3), "gelu")
    assert others
    for _, result in others:
        np.testing.assert_allclose(result, expected, rtol=2e-3, atol=5e-4)

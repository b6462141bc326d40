import copy
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from backends.engine.runtime import Chunk
from backends.pytorch import graphs, preparation
from tests.support import scripted, tiny
from tests.support.driving import greedy, run
from tests.support.torch_models import ARCHITECTURES, DEVICE, runtime_of, worst_error


@pytest.fixture(autouse=True)
def _few_programs(monkeypatch):
    """The interpreter is slow at the splits that fill a GPU, which the kernel tests cover."""
    if DEVICE.type == "cpu" and find_spec("triton"):
        monkeypatch.setattr("backends.pytorch.triton_method._ENOUGH_PROGRAMS", 1)


def pair(model_type, dtype=torch.float32, **options):
    """A runtime, and transformers' eager logits for the same weights."""
    model = tiny.random_model(model_type, dtype, **ARCHITECTURES[model_type])
    runtime = runtime_of(copy.deepcopy(model).to(DEVICE, dtype), **options)
    return runtime, partial(tiny.reference_logits, model)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("length", [30, 220])
def test_sdpa_matches_eager_attention(model_type, fuse, length):
    assert worst_error(*pair(model_type, fuse=fuse, capacity=300), length) < 1e-3


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@pytest.mark.heavy
def test_the_fast_path_matches_eager_attention(model_type):
    pytest.importorskip("triton")
    assert worst_error(*pair(model_type, path="graphs"), 30) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_stays_close(dtype):
    path = "graphs" if DEVICE.type == "cuda" else "sdpa"
    assert worst_error(*pair("qwen3", dtype, path=path), 30) < 0.3


@pytest.mark.parametrize("kv_cache", ["int8", "mixed", "fp8"])
@pytest.mark.parametrize(
    ("model_type", "path"),
    [
        pytest.param("qwen3", "graphs", marks=pytest.mark.heavy),
        pytest.param("gemma2", "triton", marks=pytest.mark.heavy),
        ("llama", "sdpa"),
    ],
)
def test_a_quantised_cache_stays_close(model_type, path, kv_cache):
    if path != "sdpa":
        pytest.importorskip("triton")
    error = worst_error(*pair(model_type, path=path, kv_cache=kv_cache), 30)
    assert 1e-3 < error < (0.7 if kv_cache == "fp8" else 0.15)


@pytest.mark.heavy
def test_the_engine_writes_the_same_on_the_fast_path():
    pytest.importorskip("triton")
    requests = [greedy([*range(20, 40), i], max_tokens=3 + i, n=1 + i % 2) for i in range(3)]
    replies = []
    for path in ("sdpa", "graphs"):
        model = tiny.random_model("llama", vocab_size=len(scripted.PIECES)).to(DEVICE)
        outcomes = run(scripted.engine(runtime_of(model, path), 256), *requests)
        replies.append([s.piece for each in outcomes for s in each.scores[0]])
    assert len(replies[0]) == 12
    assert replies[0] == replies[1]


@pytest.mark.heavy
def test_decodes_go_through_the_static_buffers():
    pytest.importorskip("triton")
    runtime, _ = pair("llama", path="graphs")
    one, three = (
        runtime.forward([Chunk(s, 0, [5], 1) for s in slots]) for slots in ([0], [1, 2, 3])
    )
    assert (one.data_ptr(), len(three)) == (three.data_ptr(), 3)


@pytest.mark.parametrize(
    ("fault", "expected"), [(None, "graphs"), ("graph", "triton"), ("kernel", "sdpa")]
)
@pytest.mark.heavy
def test_the_check_at_load_falls_back_with_a_warning(fault, expected, monkeypatch, caplog):
    triton_method = pytest.importorskip("backends.pytorch.triton_method")
    model = tiny.random_model("mistral", sliding_window=8).to(DEVICE)
    runtime = runtime_of(model)
    if fault == "graph":
        monkeypatch.setattr(graphs.DecodeGraphs, "_run", lambda *_: 1 / 0)
    if fault == "kernel":
        right = triton_method.constants
        monkeypatch.setattr(triton_method, "constants", lambda *a: right(*a) | {"WINDOW": 9})
    assert preparation.choose_path(runtime, model, 24) == runtime.path == expected
    assert ("fast path" in caplog.text) == bool(fault)
    assert runtime.cells.free == 256

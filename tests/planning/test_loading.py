"""What the loaders do with a plan."""

import ctypes
import mmap
from functools import partial

import pytest

from backends.base import Plan
from backends.errors import LoadError
from backends.llamacpp import loader
from backends.llamacpp.devices import GPU, Division
from backends.llamacpp.lazy_cache import fill
from backends.llamacpp.library import lib, logged
from backends.llamacpp.model import GGUFModel
from backends.planning import offer
from backends.planning.room import Room
from backends.spec import ModelSpec
from backends.system import hardware
from tests.support import popular
from tests.support.hub import REPO, hub_in_process
from tests.support.popular import write_hollow

# 1 MB of weights, and 4 kB of cache for each token.
SMALL = popular.llama(4, 256, 2, 256, kv_heads=2)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return str(write_hollow(tmp_path_factory.mktemp("small") / "small.gguf", SMALL, runs=True))


def test_the_plan_is_what_is_loaded(small, tmp_path):
    engine = loader.load(ModelSpec(source=small, host_memory="600MB"), tmp_path)
    chosen = engine.info.plan
    assert 32_768 < engine.info.context == chosen.context < 131_072
    assert engine.runtime.capacity == chosen.cache_tokens
    assert "the 600 MB of main memory that `host_memory` gives" in chosen.reasons[0]


def test_a_containers_limit_is_what_is_free(small, tmp_path, monkeypatch):
    files = {"membership": "0::/", "memory.max": "500000000", "memory.stat": "anon 100000000"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    limited = partial(hardware.available_memory, tmp_path, tmp_path / "membership")
    monkeypatch.setattr(offer, "plannable_memory", limited)
    with pytest.raises(LoadError, match="does not fit in the 400 MB of main memory that is free"):
        loader.load(ModelSpec(source=small, context=131_072), tmp_path)


def test_a_budget_and_a_neighbour_reach_the_planner(small, tmp_path, monkeypatch):
    def context(**room):
        for name, value in Room(**room).environment().items():
            monkeypatch.setenv(name, value)
        return loader.load(spec, tmp_path).info.context

    spec = ModelSpec(source=small)
    assert context(budget=6 * 10**8, neighbours=(spec.parsed_source,)) < context(budget=6 * 10**8)
    with pytest.raises(LoadError, match="100 MB of main memory that `memory_budget` allows"):
        context(budget=10**8)


def test_weights_that_cannot_fit_are_not_downloaded(tmp_path):
    (repo := tmp_path / "repo").mkdir()
    write_hollow(repo / "small-Q4_0.gguf", SMALL, runs=True)
    with hub_in_process(repo, tmp_path / "cache"):
        with pytest.raises(LoadError, match="not downloaded: its 1 MB of weights do not fit"):
            loader.load(ModelSpec(source=REPO, host_memory="1MB"), tmp_path)
        assert not list(tmp_path.glob("cache/**/*.gguf"))
        assert loader.load(ModelSpec(source=REPO, context=64), tmp_path).info.context == 64


def test_only_the_planned_experts_are_held_back(tmp_path):
    design = popular.qwen3_moe(12, 64, 4, 32, 8)
    path, chosen = write_hollow(tmp_path / "a.gguf", design, runs=True), Plan(8, 8, 1, (), 2, 0, ())
    with logged() as lines:
        GGUFModel(path, division=Division([], chosen, ModelSpec(source="a"))).close()
    moved = {line.split()[1] for line in lines if "buffer type overridden" in line}
    parts = "gate", "up", "down"
    assert moved == {f"blk.{at}.ffn_{part}_exps.weight" for at in (0, 1) for part in parts}


@pytest.mark.parametrize("splits_rows", [False, True])
def test_rows_are_split_only_where_llama_cpp_can(splits_rows, caplog):
    gpus = [GPU(at + 1, f"CUDA{at}", 0, False, splits_rows) for at in range(2)]
    chosen, params = Plan(8, 8, 1, (20, 5), 0, 0, ()), lib.llama_model_default_params()
    devices, *_ = Division(gpus, chosen, ModelSpec(source="a", split_mode="row")).apply(params)
    mode = lib.LLAMA_SPLIT_MODE_ROW if splits_rows else lib.LLAMA_SPLIT_MODE_LAYER
    assert (params.split_mode, "cannot split rows on CUDA0" not in caplog.text) == (
        mode,
        splits_rows,
    )
    assert (params.n_gpu_layers, params.tensor_split[:3]) == (25, [20, 5, 0])
    assert list(devices) == [1, 2, None]


@pytest.mark.parametrize("value", [0, 7])
@pytest.mark.parametrize(("before", "after"), [(0, 0), (64, 1), (mmap.PAGESIZE + 5, 900)])
def test_a_lazy_fill_sets_its_bytes_and_no_others(value, before, after):
    size = 8 * mmap.PAGESIZE
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.write(b"x" * size)
    start, inside = ctypes.addressof(ctypes.c_char.from_buffer(memory)), size - before - after
    fill(start + before, inside, value)
    assert memory[:] == b"x" * before + bytes([value]) * inside + b"x" * after

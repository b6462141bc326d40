"""Whole models with packed weights, and what users are told when our kernels are off."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from backends.engine.runtime import Chunk
from backends.llamacpp import loader
from backends.llamacpp.library import kernels
from backends.llamacpp.model import GGUFModel
from backends.llamacpp.runtime import LlamaRuntime
from backends.spec import ModelSpec
from benchmarks.random_gguf import Design, write_random
from tests.support.kernels import require_kernels
from tests.support.server import HEARTHGATE, ROOT, run, serving
from tests.support.tiny_gguf import write_codeshell, write_gguf

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    require_kernels()
    write_gguf(path := tmp_path_factory.mktemp("small") / "small.gguf")
    return path


def logits_of(path):
    """Of a prompt's tokens, and then of one more."""
    tokens = np.random.default_rng(0).integers(10, 200, 61).tolist()
    with closing(GGUFModel(path)) as model:
        runtime = LlamaRuntime(model, ModelSpec(source=str(path), threads=2), 128)
        prompt = runtime.forward([Chunk(0, 0, tokens[:60], 60)]).copy()
        return np.concatenate([prompt, runtime.forward([Chunk(0, 60, tokens[60:], 1)])])


@pytest.mark.parametrize(
    ("design", "kind", "kernel"),
    [
        (Design("llama", 1, 32, 8, 256), Type.IQ4_XS, "byte_products"),
        (Design("llama", 1, 32, 8, 96), Type.BF16, "float_products"),
        (Design("qwen3moe", 1, 32, 4, 256, 3, 3), Type.Q4_K, "byte_products_by_expert"),
    ],
)
def test_a_model_gives_the_logits_that_ggml_gives(small, tmp_path, design, kind, kernel):
    write_random(path := tmp_path / "model.gguf", design, kind, small)
    before = kernels.calls()
    with kernels.limited_to("off"):
        expected = logits_of(path)
    assert kernels.calls() == before
    for instructions in kernels.usable:
        with kernels.limited_to(instructions):
            assert np.abs(logits_of(path) - expected).max() < 0.1 * expected.std()
    assert (kernels.calls() - before)[kernel, "avx2"]


def test_a_model_that_looks_tokens_up_in_its_output_matrix_runs(tmp_path):
    require_kernels()
    path = write_codeshell(tmp_path / "model.gguf")
    with kernels.limited_to("off"):
        expected = logits_of(path)
    assert np.abs(logits_of(path) - expected).max() < 0.1 * expected.std()
    assert loader.load(ModelSpec(source=str(path)), tmp_path).info.architecture == "codeshell"


def test_a_model_is_not_held_twice_even_while_it_loads(small, tmp_path):
    write_random(
        path := tmp_path / "model.gguf", Design("llama", 8, 64, 32, 4096), Type.Q8_0, small
    )
    code = """
import pathlib, re, sys
from backends.llamacpp.model import GGUFModel
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
GGUFModel(pathlib.Path(sys.argv[1]))
print(peak() - before)
"""
    growth = int(subprocess.check_output([sys.executable, "-c", code, path]))
    assert 0.7 < growth / path.stat().st_size < 1.3


def test_the_banner_and_the_doctor_say_when_they_are_off_and_why(small, tmp_path):
    said = "CPU kernels are off: HEARTHGATE_KERNELS turns them off"
    with serving(tmp_path, "", small, command=HEARTHGATE, HEARTHGATE_KERNELS="off") as server:
        assert said in server.log.partition("is ready at")[2]
    # The doctor's look at torch would take most of the time.
    (tmp_path / "torch.py").write_text("raise ImportError")
    hidden = {"home": tmp_path, "command": HEARTHGATE, "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    assert said in run("doctor", HEARTHGATE_KERNELS="off", **hidden).stdout
    assert "ggml does call them" in run("doctor", **hidden).stdout

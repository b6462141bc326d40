"""Our CPU kernels give what transformers, ggml's own kernels and plain arithmetic give."""

import subprocess
import sys

import numpy as np
import pytest

from backends.base import TensorInfo
from backends.engine.runtime import Chunk
from backends.llamacpp import loader
from backends.llamacpp.library import kernels
from backends.spec import ModelSpec
from tests.support import tiny
from tests.support.kernels import require_kernels, use_an_old_compiler

TOKENS = np.random.default_rng(0).integers(10, 300, 400).tolist()


@pytest.fixture(autouse=True)
def _loaded():
    require_kernels()


def after(before, then):
    """What a new process prints, which loads libllama between these statements."""
    code = f"import sys; {before}; from backends.llamacpp.library import *; {then}"
    return subprocess.check_output([sys.executable, "-c", code], text=True)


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
    # Another prefix hides the library that was compiled at install.
    said = after(f"sys.prefix = {str(tmp_path)!r}", "print(device(), kernels.note_on([]))")
    assert said.startswith("cpu Hearthgate's faster CPU kernels are off")
    assert cause in said


@pytest.mark.heavy
def test_a_ggml_that_passes_them_by_is_noticed_and_gets_no_packed_weights():
    then = "from benchmarks.ggml_products import *; print(kernels.note_on([]), *buffer_types())"
    said = after("import llama_cpp", then)
    assert "ggml does not call them" in said
    assert "CPU_PACKED" not in said


@pytest.mark.heavy
def test_what_the_install_compiles_is_used_with_no_compiler_or_cache(tmp_path, monkeypatch):
    use_an_old_compiler(tmp_path, monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/cache")
    prefix = f"sys.prefix = {str(tmp_path)!r}"
    assert str(tmp_path) in after(f"{prefix}; import backends.llamacpp.kernels.__main__", "")
    monkeypatch.setenv("PATH", "")
    said = after(prefix, "print(kernels.usable, kernels.note_on([]))")
    assert said.startswith("('avx2',)")
    # HEARTHGATE_KERNELS may keep this process from instructions that the processor has.
    assert ("too old" in said) == bool(kernels.usable[1:] or kernels.shortfall)


def test_the_note_names_the_types_that_are_left_to_ggml():
    def tensors(**sizes):
        return [TensorInfo("blk.0.ffn_up.weight", (), kind, size) for kind, size in sizes.items()]

    assert "for IQ2_XS, Q2_K, which is 75% of" in kernels.note_on(tensors(q2_K=2, q6_K=1, iq2_xs=1))
    assert "no faster" not in kernels.note_on(tensors(q4_K=90, f16=5, f32=5))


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

"""Adapters in each runtime, against peft."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from backends.base import Adapter
from backends.engine.runtime import Chunk
from backends.errors import LoadError
from backends.llamacpp import adapters as llama_adapters
from backends.registry import loader_named
from backends.spec import ModelSpec
from tests.support import lora, tiny

TOKENS = np.random.default_rng(0).integers(10, 300, 24).tolist()
QUERY = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
CASES = {
    "llama": {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}},
    "qwen2": {"target_modules": ["q_proj", "down_proj", "lm_head"]},
    "qwen3": {},
    "phi3": {"target_modules": ["qkv_proj", "lm_head"]},
    "gpt2": {"fan_in_fan_out": True},
}


def runtime_for(backend, folder, home):
    spec = ModelSpec(source=str(folder), quantize="f32" if backend == "llama" else None)
    return loader_named(backend).load(spec, home).runtime


def logits(runtime, *keys):
    chunks = [Chunk(slot, 0, TOKENS, 5, key) for slot, key in enumerate(keys)]
    rows = np.asarray(runtime.forward(chunks)).reshape(len(keys), 5, -1).copy()
    for slot in range(len(keys)):
        runtime.truncate(slot, 0)
    return rows


def is_close(actual, model):
    expected = tiny.reference_logits(model, TOKENS)[-5:]
    return np.abs(actual - expected).max() < 0.02 * expected.std()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("backend", "kind"), [*(("llama", k) for k in list(CASES)[:3]), *(("torch", k) for k in CASES)]
)
@pytest.mark.heavy
def test_logits_match_pefts_and_unloading_restores_the_bases(backend, kind, tmp_path):
    base, _ = tiny.save_model(tmp_path / "base", kind)
    first = lora.train(base, tmp_path / "first", TOKENS, **CASES[kind])
    second = lora.train(base, tmp_path / "second", TOKENS[::-1], **CASES[kind])
    for module in second.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(0.5)
    runtime = runtime_for(backend, tmp_path / "base", tmp_path)
    before = logits(runtime, "")
    runtime.load_adapter(Adapter("1", str(tmp_path), "first"))
    runtime.load_adapter(Adapter("2", str(tmp_path), "second", 0.5))
    keys = ["1", "", "2", "1"]
    rows = (
        logits(runtime, *keys) if runtime.mixes_adapters else [logits(runtime, k)[0] for k in keys]
    )
    matches = [[is_close(each, model) for model in (base, first, second)] for each in rows]
    assert np.array_equal(matches, np.eye(3)[[1, 0, 2, 1]])
    runtime.drop_adapter("1")
    assert np.array_equal(logits(runtime, ""), before)
    assert is_close(logits(runtime, "2")[0], second)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    base, _ = tiny.save_model(folder / "base", "llama")
    return folder, lora.train(base, folder / "good", TOKENS)


@pytest.fixture(scope="module", params=["llama", "torch"])
def runtime(request, trained):
    return runtime_for(request.param, trained[0] / "base", trained[0])


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({QUERY: np.ones((4, 65), np.float32)}, {}, f"{QUERY} has the shape"),
        ({QUERY: np.full((4, 64), np.nan, np.float32)}, {}, f"{QUERY} has values"),
        ({QUERY: None}, {}, "q_proj.lora_B.weight lacks"),
        ({QUERY.replace(".0.", ".7."): np.ones((4, 64), np.float32)}, {}, "layers.7.self_attn"),
        ({"base_model.model.lm_head.weight": np.ones(3, np.float32)}, {}, "lm_head.weight is not"),
        ({}, {"peft_type": "IA3"}, "not that of a LoRA"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "convert"),
        ({}, {"alora_invocation_tokens": [1]}, "alora"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(
    runtime, trained, tmp_path, tensors, config, cause
):
    folder = shutil.copytree(trained[0] / "good", tmp_path / "bad")
    weights, settings = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    save_file({k: v for k, v in (load_file(weights) | tensors).items() if v is not None}, weights)
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
    before = logits(runtime, "")
    with pytest.raises(LoadError, match=cause):
        runtime.load_adapter(Adapter("bad", str(tmp_path), "bad"))
    assert np.array_equal(logits(runtime, ""), before)


def test_a_gguf_adapter_works_on_llama(runtime, trained, tmp_path):
    folder, adapted = trained
    llama = runtime_for("llama", folder / "base", folder)
    llama_adapters._convert(llama._model, folder / "good", tmp_path / "a.gguf")
    adapter = Adapter("gguf", str(tmp_path), "a.gguf")
    if runtime.mixes_adapters:
        with pytest.raises(LoadError, match="PEFT folders"):
            runtime.load_adapter(adapter)
        return
    runtime.load_adapter(adapter)
    assert is_close(logits(runtime, "gguf")[0], adapted)
    tiny.save_model(tmp_path / "wider", "llama", intermediate_size=128)
    with pytest.raises(LoadError, match=r"blk\.0\.ffn_down\.weight"):
        runtime_for("llama", tmp_path / "wider", tmp_path).load_adapter(adapter)
    (tmp_path / "a.gguf").write_bytes((tmp_path / "a.gguf").read_bytes()[:-200])
    with pytest.raises(LoadError, match="truncated"):
        runtime.load_adapter(adapter)

"""llama.cpp's own converter, and judging a model by its config."""

import json
import logging
from importlib.metadata import version
from unittest.mock import Mock

import numpy as np
import pytest

from backends import auto
from backends.artifacts import storage
from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.progress import reporting
from backends.base import Embed
from backends.engine.runtime import Chunk
from backends.errors import LoadError
from backends.llamacpp import loader
from backends.llamacpp.convert import writer
from backends.llamacpp.convert.choice import official_architecture
from backends.llamacpp.convert.official import package, support
from backends.llamacpp.convert.official.job import ConverterError
from backends.registry import loader_named
from backends.spec import ModelSpec
from tests.support import tiny
from tests.support.driving import run
from tests.support.hub import REPO, hub_in_process

LLAMA = tiny.SHAPE | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


def described(folder, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(LLAMA | changes))
    for name in ("tokenizer.json", "model.safetensors"):
        (folder / name).write_text("{}")
    return Checkpoint(folder)


def test_the_converter_is_of_the_installed_version():
    assert version("llama-cpp-python") == package.VERSION


def test_a_source_package_with_another_hash_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(package, "cache_folder", lambda: tmp_path)
    (tmp_path / f"llama_cpp_python-{package.VERSION}.tar.gz").write_text("something else")
    with pytest.raises(LoadError, match=package.SHA256):
        package.source_tree()
    assert not any(path.is_dir() for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "is_ours"),
    [
        ({"unsloth_version": "1", "attention_dropout": 0.1, "is_causal": True, "new": None}, True),
        ({"num_beams": 1, "torchscript": False, "pruned_heads": {}, "min_length": 0}, True),
        ({"pruned_heads": {"0": [1]}}, False),
        ({"is_causal": False}, False),
        ({"attention_multiplier": 0.5}, False),
        ({"auto_map": {"AutoModel": "own.Model"}}, False),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "beta_fast": 8}}, False),
        ({"quantization_config": {"quant_method": "fp8"}}, False),
    ],
)
def test_our_converter_takes_only_settings_that_it_knows(tmp_path, changes, is_ours):
    expected = None if is_ours else "LlamaForCausalLM"
    assert official_architecture(described(tmp_path, **changes)) == expected


def test_without_torch_one_line_says_what_to_install(tmp_path, monkeypatch):
    described(tmp_path, is_causal=False)
    monkeypatch.setattr(support, "missing", lambda *_: ["torch"])
    monkeypatch.setattr(auto, "is_installed", lambda: False)
    with pytest.raises(
        LoadError, match=r"^the built-in .*`is_causal`.*needs torch: .*\[torch\].*$"
    ):
        auto.fetch(ModelSpec(source=str(tmp_path)), tmp_path)


@pytest.mark.parametrize(
    ("backend", "changes", "cause"),
    [
        ("auto", {"model_type": "novel", "architectures": ["NovelForCausalLM"]}, "Novel.*novel"),
        ("auto", {"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ("auto", {"model_type": "vit", "architectures": ["ViTModel"]}, "only causal models"),
        ("auto", {"quantization_config": {"quant_method": "awq", "bits": 3}}, "(?i)awq.*awq"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("torch", {"attention_chunk_size": 8}, "chunked attention"),
    ],
)
def test_a_repo_that_cannot_be_served_is_refused_before_its_weights(
    tmp_path, backend, changes, cause
):
    described(tmp_path / "repo", **changes)
    with hub_in_process(tmp_path / "repo", tmp_path / "cache") as asked:
        with pytest.raises(LoadError, match=cause):
            loader_named(backend).fetch(ModelSpec(source=REPO), tmp_path)
        assert {path.rpartition(".")[2] for path in asked if "/resolve/" in path} == {"json"}


def test_auto_turns_to_torch_if_the_converter_fails(tmp_path, monkeypatch, caplog):
    def fail(job):
        raise ConverterError("it met an odd tensor")

    described(tmp_path, novelty=1)
    monkeypatch.setattr(writer, "run", fail)
    monkeypatch.setattr(auto, "_torch_has_cuda", lambda: False)
    with caplog.at_level(logging.WARNING):
        assert auto.fetch(ModelSpec(source=str(tmp_path)), tmp_path) == tmp_path
    assert "odd tensor" in caplog.text
    with pytest.raises(ConverterError):
        auto.fetch(ModelSpec(source=f"{tmp_path}:Q4_0"), tmp_path)


@pytest.mark.parametrize("is_lasting", [True, False])
def test_auto_tries_a_failed_conversion_again_only_if_it_may_now_work(
    tmp_path, monkeypatch, is_lasting
):
    described(folder := tmp_path / "model", novelty=1)
    converter = Mock(side_effect=ConverterError("it met an odd tensor", is_lasting=is_lasting))
    monkeypatch.setattr(writer, "run", converter)
    monkeypatch.setattr(auto, "_torch_has_cuda", lambda: False)

    def tries(refresh=False, **settings):
        converter.reset_mock()
        spec = ModelSpec(source=str(folder), **settings)
        assert auto.fetch(spec, tmp_path, refresh=refresh) == folder
        return converter.called

    assert (tries(), tries()) == (True, not is_lasting)
    assert tries(refresh=True)
    described(folder, novelty=22)
    assert (tries(), tries(), tries(trust_remote_code=True)) == (True, not is_lasting, True)


@pytest.mark.parametrize("path", ["../other", "/other"])
def test_a_module_outside_the_models_folder_is_refused(tmp_path, path):
    checkpoint = described(tmp_path)
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": path}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(LoadError, match="outside its folder"):
        official_architecture(checkpoint)


@pytest.mark.heavy
def test_another_architecture_matches_transformers_and_can_be_freed(tmp_path):
    folder, home = tmp_path / "a {model}", tmp_path / "home"
    reference, tokenizer = tiny.save_model(folder, "smollm3", num_hidden_layers=4)
    spec, own = ModelSpec(source=f"{folder}:F32", flash_attention=False), set(folder.iterdir())
    with reporting((heard := []).append):
        engine = auto.load(spec, home)
    assert (engine.info.architecture, heard[-1].status) == ("smollm3", "converting")
    assert heard[-1].completed == heard[-1].total > 0
    for text in tiny.SAMPLES:
        assert engine.tokenizer.encode(text, True) == tokenizer.encode(text)
    tokens = tokenizer.encode(" ".join(tiny.CORPUS))[:60]
    expected = tiny.reference_logits(reference, tokens)
    actual = engine.runtime.forward([Chunk(0, 0, tokens, len(tokens))])
    assert np.abs(actual - expected).max() < 0.02 * expected.std()

    [source] = storage.stored_sources(home)
    [file] = storage.stored_files(source, home)
    assert storage.free(spec.parsed_source, home) == file.size_bytes > 0
    assert (storage.stored_sources(home), set(folder.iterdir())) == ([], own)


@pytest.mark.parametrize("is_trusted", [False, True])
@pytest.mark.heavy
def test_the_converter_runs_a_repos_code_only_when_trusted(tmp_path, monkeypatch, is_trusted):
    """For GLM-4, it tells transformers to trust the tokenizer."""
    folder, witness = tmp_path / "model", tmp_path / "ran"
    _, tokenizer = tiny.save_model(folder, "glm4", head_dim=16)
    tokenizer.add_tokens(["<|endoftext|>", "<|user|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(witness)!r}, 'w').close()\n"
        "class Own(transformers.PreTrainedTokenizerFast):\n    pass\n"
    )
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"auto_map": {"AutoTokenizer": [None, "own.Own"]}}))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    loader.fetch(ModelSpec(source=str(folder), trust_remote_code=is_trusted), tmp_path)
    assert witness.exists() == is_trusted


@pytest.mark.heavy
def test_a_causal_reranker_as_llama_cpp_converts_it(tmp_path):
    """Its converter knows Qwen3's by name, and writes a head and a template of its own."""
    folder = tmp_path / "Qwen3-Reranker"
    reference, tokenizer = tiny.save_model(folder, "qwen3", head_dim=16, novelty=1)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    engine = loader.load(ModelSpec(source=f"{folder}:F32"), tmp_path)
    template = engine.info.vocabulary.input_format.template
    messages = [{"role": "query", "content": "Warm?"}, {"role": "document", "content": "It is."}]
    text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert "<Query>: Warm?\n<Document>: It is.<|im_end|>" in text
    logits = tiny.reference_logits(reference, tokens := tokenizer.encode(text))[-1]
    yes, no = logits[tokenizer.convert_tokens_to_ids(["yes", "no"])]
    [score] = np.frombuffer(run(engine, Embed([tokens]))[0].vectors[0], "<f4")
    assert (engine.info.task, score) == ("rerank", pytest.approx(1 / (1 + np.exp(no - yes)), 0.02))

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from backends.artifacts.checkpoint import Checkpoint
from backends.base import Embed
from backends.engine.runtime import Chunk
from backends.errors import LoadError
from backends.llamacpp import loader
from backends.llamacpp.convert import writer
from backends.llamacpp.model import GGUFModel
from backends.llamacpp.runtime import LlamaRuntime
from backends.llamacpp.tokenizer import GGUFTokenizer
from backends.registry import loader_named
from backends.spec import ModelSpec
from tests.support import tiny
from tests.support.driving import run
from tests.support.server import CHAT_MODEL, EMBEDDING_MODEL, environment

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
CASES = {
    "llama3": ("llama", {"tokenizer": "llama3", "rope_parameters": LLAMA3_ROPE}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": LINEAR},
    ),
    "mistral": ("mistral", {"tokenizer": "sentencepiece", "head_dim": 32, "dtype": torch.float16}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


def convert(folder, home, quantize="f32"):
    return loader.fetch(ModelSpec(source=str(folder), quantize=quantize), home)


def logits_of(model, tokens):
    runtime = LlamaRuntime(model, ModelSpec(source="x", flash_attention=False), 256)
    return runtime.forward([Chunk(0, 0, tokens, len(tokens))]).copy()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("case", CASES)
def test_ids_and_logits_match_transformers(case, tmp_path):
    model_type, options = CASES[case]
    reference, tokenizer = tiny.save_model(tmp_path / "model", model_type, **options)
    model = GGUFModel(convert(tmp_path / "model", tmp_path))
    # The second is what llama.cpp's own programs would make of the file.
    for ours in (model.tokenizer, GGUFTokenizer(model.vocab)):
        for text in tiny.SAMPLES if ours is model.tokenizer else tiny.CORPUS:
            ids = tokenizer.encode(text)
            assert ours.encode(text, True) == ids
            spelled = b"".join(ours.piece(t) for t in ids if t not in ours.hidden_tokens).decode()
            assert spelled == (" " + text.removeprefix(" ") if ours.adds_space else text)
    tokens = tokenizer.encode(" ".join(tiny.CORPUS))[:60]
    expected = tiny.reference_logits(reference, tokens)
    assert np.abs(logits_of(model, tokens) - expected).max() < 0.02 * expected.std()


@pytest.fixture(scope="module")
def real_logprobs(chat_folder, reference_tokenizer):
    tokens = reference_tokenizer.encode(" ".join(tiny.CORPUS))[:60]
    reference = transformers.AutoModelForCausalLM.from_pretrained(chat_folder, dtype=torch.float32)
    return tokens, torch.tensor(tiny.reference_logits(reference, tokens)).log_softmax(-1)


@pytest.mark.parametrize(("quantize", "limit"), [("f32", 1e-4), ("q8_0", 0.01), ("q4_k_m", 0.15)])
@pytest.mark.heavy
def test_a_real_model_matches_transformers(
    real_logprobs, reference_tokenizer, home, quantize, limit
):
    model = GGUFModel(convert(CHAT_MODEL, home, quantize))
    assert model.quantization == quantize.upper()
    for text in tiny.SAMPLES:
        assert model.tokenizer.encode(text, True) == reference_tokenizer.encode(text)
        assert GGUFTokenizer(model.vocab).encode(text, True) == reference_tokenizer.encode(text)
    tokens, expected = real_logprobs
    actual = torch.tensor(logits_of(model, tokens)).log_softmax(-1)
    assert (expected.exp() * (expected - actual)).sum(-1).mean() < limit


def test_libllama_tokenises_a_converted_bert_as_transformers_does(embedding_folder, home):
    ours = GGUFTokenizer(GGUFModel(convert(EMBEDDING_MODEL, home, None)).vocab)
    reference = transformers.AutoTokenizer.from_pretrained(embedding_folder)
    for text in tiny.SAMPLES:
        assert ours.encode(text, True) == reference.encode(text)


def test_a_tokenizer_file_that_states_no_type_is_converted(embedding_folder, tmp_path):
    folder = shutil.copytree(embedding_folder, tmp_path / "model")
    definition = json.loads((folder / "tokenizer.json").read_text())
    del definition["model"]["type"]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    assert GGUFModel(convert(folder, tmp_path, None)).metadata("tokenizer.ggml.model") == "bert"


@pytest.mark.parametrize(
    ("model_type", "pooling", "normalize"), [("bert", "cls", False), ("qwen3", "lasttoken", True)]
)
@pytest.mark.heavy
def test_an_embedders_own_pooling_and_normalisation_are_kept(
    tmp_path, backend, model_type, pooling, normalize
):
    reference = tiny.save_embedder(tmp_path / "model", model_type, pooling, normalize)
    quantize = "f32" if backend == "llama" else None
    spec = ModelSpec(source=str(tmp_path / "model"), quantize=quantize)
    engine = loader_named(backend).load(spec, tmp_path)
    inputs = [engine.tokenizer.encode(text, True) for text in tiny.SAMPLES]
    for _ in range(2):
        vectors = np.array([np.frombuffer(v, "<f4") for v in run(engine, Embed(inputs))[0].vectors])
        assert vectors == pytest.approx(reference.encode(tiny.SAMPLES), abs=0.02)
    assert engine.info.context == 100


def test_the_generation_config_and_a_sliding_window_carry_over(tmp_path):
    tiny.save_model(tmp_path, "mistral", sliding_window=128)
    generation = {"temperature": 0.7, "top_k": 20, "eos_token_id": [2, 77]}
    (tmp_path / "generation_config.json").write_text("\ufeff" + json.dumps(generation))
    engine = loader.load(ModelSpec(source=str(tmp_path)), tmp_path)
    assert engine.info.sampling_defaults == {"temperature": 0.7, "top_k": 20}
    assert (engine.tokenizer.end_tokens, engine.info.context) == ({2, 77}, 128)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "helium", "architectures": ["HeliumForCausalLM"]}, "Helium"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Classification"),
    ],
)
def test_what_cannot_be_converted_is_refused_with_advice(tmp_path, changes, named):
    tiny.save_model(tmp_path, "llama")
    edit_config(tmp_path, **changes)
    with pytest.raises(LoadError, match=rf"{named}.*GGUF repo"):
        convert(tmp_path, tmp_path)


def test_a_conversion_is_cached_until_the_checkpoint_changes(tmp_path):
    tiny.save_model(tmp_path, "llama")
    first = convert(tmp_path, tmp_path)
    stamp = first.stat().st_mtime_ns
    assert convert(tmp_path, tmp_path).stat().st_mtime_ns == stamp
    edit_config(tmp_path, rms_norm_eps=0.5)
    second = convert(tmp_path, tmp_path)
    assert list(first.parent.glob("*.gguf*")) == [second] != [first]


def test_a_failed_conversion_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fill_the_disk(source, target, quant):
        target.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    tiny.save_model(tmp_path, "llama")
    output = tmp_path / "out" / "model.gguf"
    output.parent.mkdir()
    output.write_bytes(b"old")
    monkeypatch.setattr(writer, "_quantize", fill_the_disk)
    with pytest.raises(LoadError, match="No space left"):
        writer.convert(Checkpoint(tmp_path), output, "q8_0", "tiny")
    assert [path.read_bytes() for path in output.parent.iterdir()] == [b"old"]


@pytest.mark.heavy
def test_converting_and_loading_import_no_torch(tmp_path):
    tiny.save_model(tmp_path, "llama", dtype=torch.bfloat16)
    program = (
        "import sys, pathlib; sys.modules['torch'] = sys.modules['transformers'] = None\n"
        "from backends.llamacpp.loader import ModelSpec, load\n"
        "print(load(ModelSpec(source='.'), pathlib.Path('home')).info.quantization)"
    )
    assert (
        subprocess.check_output(
            [sys.executable, "-c", program], cwd=tmp_path, env=environment(tmp_path)
        )
        == b"Q8_0\n"
    )

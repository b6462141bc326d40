"""Our own encoder gives transformers' vectors and scores, with each set of instructions."""

import json
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from backends import auto
from backends.base import Embed
from backends.errors import BackendError, LoadError
from backends.llamacpp import loader
from backends.llamacpp.encoders.packed import PackedEncoder
from backends.llamacpp.library import kernels
from backends.llamacpp.runtime import LlamaEncoder
from backends.spec import ModelSpec
from tests.support import tiny
from tests.support.driving import run
from tests.support.kernels import require_kernels
from tests.support.server import EMBEDDING_MODEL

pytestmark = pytest.mark.heavy

# Around the edges of a strip, a tile and a block.
LENGTHS = [1, 2, 31, 33, 128, 131, 7, 530]
INPUTS = [np.random.default_rng(n).integers(10, 300, n).tolist() for n in LENGTHS]
LEAST_COSINE = {"f16": 0.9999, "q8_0": 0.999}


@pytest.fixture(autouse=True)
def _loaded():
    require_kernels()


def save(folder, model_type, kind=transformers.AutoModel, **changes):
    """Heads have 32 numbers, and biases and norms are not the usual zeros and ones."""
    config = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config |= {"num_hidden_layers": 2, "vocab_size": 340, "max_position_embeddings": 600}
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **config | changes))
    for name, weights in model.named_parameters():
        weights.data += torch.randn_like(weights) * (1 if "relative" in name else 0.08)
    model.save_pretrained(folder / "model")
    tiny.save_tokenizer(folder / "model", "qwen2")
    return model.eval()


def engines(monkeypatch, spec, home):
    for best in range(len(usable := kernels.usable)):
        monkeypatch.setattr(kernels, "usable", usable[: best + 1])
        engine = auto.load(spec, home)
        assert engine.runtime.instructions == usable[best]
        yield engine


def outputs(engine, inputs):
    [event] = run(engine, Embed(inputs))
    return np.stack([np.frombuffer(each, np.float32) for each in event.vectors])


def cosines(a, b):
    a, b = (np.float64(each) / np.linalg.norm(np.float64(each), axis=1)[:, None] for each in (a, b))
    return (a * b).sum(1)


@torch.no_grad()
def states(model, inputs):
    return [model(torch.tensor([tokens])).last_hidden_state[0].numpy() for tokens in inputs]


@pytest.mark.parametrize(
    ("model_type", "quant", "pooling", "threads", "changes"),
    [
        ("bert", "f16", "mean", 2, {}),
        ("bert", "q8_0", "cls", 3, {}),
        # Heads of 24, and a width that cannot be rotated.
        ("bert", "q8_0", "last", 1, {"hidden_size": 96}),
        ("mpnet", "f16", "last", 3, {}),
        ("mpnet", "q8_0", "mean", 2, {"num_attention_heads": 2}),
    ],
)
def test_vectors(tmp_path, monkeypatch, model_type, quant, pooling, threads, changes):
    pool = {"mean": lambda s: s.mean(0), "cls": lambda s: s[0], "last": lambda s: s[-1]}[pooling]
    expected = list(map(pool, states(save(tmp_path, model_type, **changes), INPUTS)))
    settings = {"quantize": quant, "pooling": pooling, "threads": threads}
    for engine in engines(monkeypatch, ModelSpec(source=f"{tmp_path}/model", **settings), tmp_path):
        assert (engine.info.backend, engine.info.quantization) == ("llama", quant.upper())
        assert cosines(outputs(engine, INPUTS), expected).min() > LEAST_COSINE[quant]


def test_scores(tmp_path, monkeypatch):
    kind = transformers.AutoModelForSequenceClassification
    model = save(tmp_path, "bert", kind, num_labels=1)
    # The second half of the vocabulary is for the document's tokens.
    pairs = [each[:5] + [token + 340 for token in each[5:]] for each in INPUTS]
    with torch.no_grad():
        ids = [torch.tensor([each]) for each in pairs]
        expected = [model(i % 340, token_type_ids=i // 340).logits.sigmoid().item() for i in ids]
    assert np.std(expected) > 0.05
    for engine in engines(monkeypatch, ModelSpec(source=f"{tmp_path}/model"), tmp_path):
        np.testing.assert_allclose(outputs(engine, pairs)[:, 0], expected, atol=0.005)


def test_roberta_as_llama_cpps_converter_writes_it(tmp_path, monkeypatch):
    """Its positions start after the padding's, and its classifier has other names."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    kind = transformers.AutoModelForSequenceClassification
    sizes = {"vocab_size": len(tokenizer), "type_vocab_size": 1, "max_position_embeddings": 532}
    model = save(tmp_path, "roberta", kind, num_labels=1, **sizes)
    model.save_pretrained(folder := tmp_path / "roberta")
    tokenizer.save_pretrained(folder)
    expected = [model(torch.tensor([each])).logits.sigmoid().item() for each in INPUTS]
    assert np.std(expected) > 0.05
    for engine in engines(monkeypatch, ModelSpec(source=str(folder)), tmp_path):
        np.testing.assert_allclose(outputs(engine, INPUTS)[:, 0], expected, atol=0.01)


@pytest.mark.parametrize("quant", LEAST_COSINE)
def test_trained_weights_with_their_outliers(tmp_path, monkeypatch, quant):
    folder = snapshot_download(EMBEDDING_MODEL, allow_patterns=["config.json", "*.safetensors"])
    model, texts = transformers.AutoModel.from_pretrained(folder), sorted(topics.values())[:8]
    for engine in engines(monkeypatch, ModelSpec(source=f"{EMBEDDING_MODEL}:{quant}"), tmp_path):
        inputs = [engine.tokenizer.encode(t[: 20 + 60 * n], True) for n, t in enumerate(texts)]
        expected = [each.mean(0) for each in states(model, inputs)]
        assert cosines(outputs(engine, inputs), expected).min() > LEAST_COSINE[quant]


@pytest.mark.parametrize(("quant", "changes"), [("f32", {}), ("f16", {"intermediate_size": 72})])
def test_what_it_cannot_compute_is_left_to_libllama(tmp_path, quant, changes):
    expected = [each.mean(0) for each in states(save(tmp_path, "bert", **changes), INPUTS)]
    engine = loader.load(ModelSpec(source=f"{tmp_path}/model", quantize=quant), tmp_path)
    assert isinstance(engine.runtime, LlamaEncoder)
    assert cosines(outputs(engine, INPUTS), expected).min() > 0.999


def test_without_the_kernels_mpnet_goes_to_torch(tmp_path, monkeypatch):
    save(tmp_path, "mpnet")
    spec = ModelSpec(source=f"{tmp_path}/model", pooling="mean")
    assert auto.choose(spec, tmp_path / "model", tmp_path)[0] == "llama"
    assert loader.survey(spec, tmp_path / "model", tmp_path).info.context == 598
    monkeypatch.setattr(kernels, "usable", ())
    assert auto.choose(spec, tmp_path / "model", tmp_path)[0] == "torch"


def test_weights_that_do_not_match_the_config_are_refused(tmp_path):
    save(tmp_path, "mpnet")
    config = json.loads((path := tmp_path / "model/config.json").read_text())
    path.write_text(json.dumps(config | {"intermediate_size": 512}))
    with pytest.raises(LoadError, match=r"lacks a blk.0.ffn_up.weight of shape \(512, 128\)"):
        loader.load(ModelSpec(source=f"{tmp_path}/model"), tmp_path)


def test_a_truncated_file_is_refused(tmp_path):
    save(tmp_path, "bert")
    whole = loader.fetch(ModelSpec(source=f"{tmp_path}/model"), tmp_path)
    (cut := tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:-5000])
    with pytest.raises(LoadError, match="cannot load"):
        loader.load(ModelSpec(source=str(cut)), tmp_path)


@pytest.mark.parametrize("inputs", [[[340]], [[-1]], [[5], []], [[5] * 601], [[5] * 400] * 2])
def test_inputs_that_would_reach_outside_its_arrays_are_refused(tmp_path, inputs):
    save(tmp_path, "bert")
    encoder = loader.load(ModelSpec(source=f"{tmp_path}/model"), tmp_path).runtime
    assert isinstance(encoder, PackedEncoder)
    with pytest.raises(BackendError):
        encoder.encode(inputs)

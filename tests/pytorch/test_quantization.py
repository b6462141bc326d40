"""`quantize`, and all that surrounds a quantised model. tests/gpu has each format's logits."""

import gc
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from backends import auto
from backends.base import Adapter, Embed
from backends.engine.runtime import Chunk
from backends.errors import LoadError
from backends.llamacpp import loader as llama
from backends.planning import configs
from backends.process import survey
from backends.pytorch import fitting, loader
from backends.pytorch.fusion import FusedLayer, fuse_layers
from backends.pytorch.quantized import rounding
from backends.pytorch.quantized.grouping import measure
from backends.pytorch.quantized.layers import QuantizedLinear, quantized_tensors
from backends.pytorch.quantized.schemes import scheme_of
from backends.pytorch.weights import check_quantization, load_weights
from backends.spec import ModelSpec
from tests.support import lora, tiny
from tests.support.driving import run
from tests.support.server import serving
from tests.support.torch_models import ARCHITECTURES, RECURRENT, SPARSE
from tests.support.wire import chat
from tests.support.write_quantized import FOLDER, WRITERS

TOKENS = list(range(20, 44))
heavy = pytest.mark.heavy


def load(folder, **settings):
    spec = ModelSpec(source=str(folder), device="cpu", dtype="float32", threads=1, **settings)
    return loader.load(spec, folder)


def load_checkpoint(name):
    kind, device = transformers.AutoModelForCausalLM, torch.device("cpu")
    return load_weights(ModelSpec(source="m"), FOLDER / name, kind, device, torch.float32)


def logits(runtime, adapter=""):
    rows = runtime.forward([Chunk(0, 0, TOKENS, len(TOKENS), adapter)]).numpy().copy()
    runtime.truncate(0, 0)
    return rows


def rounded(model, kind, engine):
    """`model`, with the weights that `engine` has quantised rounded in the same way."""
    for tensor in engine.info.tensors:
        if tensor.dtype == kind.upper():
            weight = model.get_parameter(tensor.name).data
            module = model.get_submodule(tensor.name.rpartition(".")[0])
            is_transposed = getattr(module, "is_transposed", model.config.model_type == "gpt2")
            upright = weight.mT if is_transposed else weight
            upright.copy_(rounding.round_matrix(upright, kind).dense(torch.float32))
    return model


@pytest.mark.parametrize(("kind", "most"), [("fp8", 0.03), ("int8", 0.01), ("int4", 0.1)])
def test_rounding_loses_no_more_than_its_bits_must(kind, most):
    torch.manual_seed(0)
    weight = torch.randn(40, 128) * torch.logspace(-4, 1, 40)[:, None]
    weight[3] = 0
    errors = rounding.round_matrix(weight, kind).dense(torch.float32) - weight
    errors = errors.norm(dim=1) / weight.norm(dim=1).clamp(min=1e-20)
    assert most / 3 < errors.mean() < most
    assert errors.max() < 1.5 * most


@heavy
@pytest.mark.parametrize(
    ("model_type", "kind", "count"),
    [
        *(("llama", kind, 14) for kind in ("fp8", "int8", "int4")),
        ("gpt2", "int8", 8),
        ("mixtral", "int4", 12),
        ("gpt_oss", "fp8", 12),
        ("qwen3_5_text", "int8", None),
    ],
)
def test_quantize_serves_the_rounded_model_at_its_true_size(tmp_path, model_type, kind, count):
    model, _ = tiny.save_model(
        tmp_path, model_type, **(ARCHITECTURES | RECURRENT | SPARSE)[model_type]
    )
    engine, dense = load(tmp_path, quantize=kind), tiny.reference_logits(model, TOKENS)
    info, parameters = engine.info, model.num_parameters()
    assert (info.quantization, info.parameters) == (kind.upper(), parameters)
    assert count in (None, sum(tensor.dtype == kind.upper() for tensor in info.tensors))
    expected = tiny.reference_logits(rounded(model, kind, engine), TOKENS)
    assert np.abs(logits(engine.runtime) - expected).max() < 1e-3 < np.abs(dense - expected).max()
    spec = ModelSpec(source="m", device="cpu", dtype="float32", quantize=kind)
    planned = fitting.survey(spec, tmp_path).info
    assert (planned.quantization, planned.parameters) == (kind.upper(), parameters)
    assert planned.size_bytes == pytest.approx(info.size_bytes, rel=0.01)
    assert info.size_bytes < 0.75 * 4 * parameters


@heavy
def test_only_one_dense_matrix_is_in_memory_at_a_time(tmp_path, monkeypatch):
    tiny.save_model(tmp_path, "llama")
    alive, right = [], rounding.round_matrix

    def watched(weight, kind):
        held = (
            each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
        )
        shapes = [tuple(each.shape) for each in held if each.dtype == torch.float32 and each.is_cpu]
        alive.append(shapes.count((96, 64)))
        return right(weight, kind)

    monkeypatch.setattr(rounding, "round_matrix", watched)
    gc.collect()
    load(tmp_path, quantize="int4")
    assert len(alive) == 14
    assert max(alive) - min(alive) == 1


@heavy
def test_running_out_of_memory_while_rounding_is_told_as_such(tmp_path, monkeypatch):
    tiny.save_model(tmp_path, "llama")
    monkeypatch.setattr(rounding, "round_matrix", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(LoadError, match="does not fit"):
        load(tmp_path, quantize="int8")


@heavy
@pytest.mark.parametrize("name", WRITERS)
def test_the_planner_counts_what_a_checkpoint_takes_once_loaded(name):
    model = load_checkpoint(name)
    tensors = quantized_tensors(model)
    size = sum(each.size_bytes for each in tensors) + 4 * model.num_parameters()
    parameters = sum(np.prod(each.shape) for each in tensors) + model.num_parameters()
    scheme = scheme_of(
        json.loads((FOLDER / name / "config.json").read_text())["quantization_config"]
    )
    planned = measure(configs.tensor_headers(FOLDER / name), 4, scheme, None)
    assert planned == (pytest.approx(parameters, rel=0.001), pytest.approx(size, rel=0.03))


@heavy
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_an_adapter_adds_to_quantised_weights(tmp_path, model_type):
    model, _ = tiny.save_model(tmp_path / "base", model_type)
    engine = load(tmp_path / "base", quantize="int4")
    adapted = lora.train(rounded(model, "int4", engine), tmp_path / "adapter", TOKENS, steps=2)
    engine.runtime.load_adapter(Adapter("key", str(tmp_path), "adapter"))
    expected = tiny.reference_logits(adapted, TOKENS)
    assert np.abs(logits(engine.runtime, "key") - expected).max() < 1e-2
    assert np.abs(logits(engine.runtime) - expected).max() > 0.1


@heavy
def test_an_embedder_can_be_quantised(tmp_path):
    reference = tiny.save_embedder(tmp_path / "model", "bert", "mean", True)
    engine = load(tmp_path / "model", quantize="int8")
    [outcome] = run(engine, Embed([engine.tokenizer.encode(tiny.SAMPLES[0], True)]))
    likeness = np.frombuffer(outcome.vectors[0], "<f4") @ reference.encode(tiny.SAMPLES[0])
    assert (engine.info.quantization, 0.99 < likeness < 1 - 1e-6) == ("INT8", True)


class Scaled(torch.nn.Linear):
    """As other libraries' layers are: it has a `weight`, which is not the whole story."""

    def forward(self, inputs):
        return 2 * super().forward(inputs)


@pytest.mark.parametrize("change", ["subclass", "hook", "bias", "mixed"])
def test_a_layer_that_is_not_understood_is_not_fused(change):
    model = tiny.random_model("llama")
    attention = model.model.layers[0].self_attn
    if change == "subclass":
        attention.k_proj.__class__ = Scaled
    elif change == "hook":
        attention.k_proj.register_forward_hook(lambda *call: 2 * call[-1])
    elif change == "bias":
        attention.k_proj.bias = torch.nn.Parameter(torch.ones(32))
    else:
        matrix = rounding.round_matrix(attention.k_proj.weight.data, "int8")
        attention.k_proj = QuantizedLinear(matrix, None, torch.float32)
    fuse_layers(model)
    assert [isinstance(layer, FusedLayer) for layer in model.model.layers] == [False, True]


def compressed(bits=4, **settings):
    groups = {"g": {"weights": {"num_bits": bits, "type": "int"}}}
    usual = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return usual | {"config_groups": groups} | settings


@pytest.mark.parametrize(
    ("stored", "settings", "cause"),
    [
        ({"quant_method": "gptq", "bits": 3}, {}, "gptq with bits 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, {}, "format marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, {}, "format gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, {}, "e5m2"),
        ({"quant_method": "novel"}, {}, "by novel, which"),
        ({"quant_method": "hqq"}, {}, "by hqq: "),
        ({"bits": 4, "group_size": 64}, {}, "an unnamed method"),
        (compressed(format="nvfp4-pack-quantized"), {}, "nvfp4"),
        (compressed(bits=2), {}, "bits 2"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), {}, "sparse-24"),
        (compressed(transform_config={"config_groups": {"u": {}}}), {}, "transform_config"),
        ({"quant_method": "awq"}, {"quantize": "int4"}, "quantised already, by awq"),
        ({"quant_method": "awq"}, {"tensor_parallel": 2}, "`tensor_parallel` does not take AWQ"),
        ({}, {"quantize": "fp8", "tensor_parallel": 2}, "`tensor_parallel` does not take FP8"),
    ],
)
def test_what_cannot_be_read_is_refused_by_its_config(stored, settings, cause):
    with pytest.raises(LoadError, match=cause):
        check_quantization(ModelSpec(source="m", **settings), stored)


KEYS = "model.layers.0.self_attn.k_proj"


@heavy
@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("awq", lambda t, _: t.pop(f"{KEYS}.qzeros"), "k_proj.weight lacks its 'qzeros'"),
        ("awq", lambda t, _: t.pop(f"{KEYS}.scales"), f"lack {KEYS}.weight"),
        ("awq", lambda t, _: t.update({f"{KEYS}.scales": torch.ones(2, 8)}), "cannot read.*k_proj"),
        ("awq", lambda _, c: c.update(intermediate_size=128), "config says"),
        ("fp8-block", lambda t, _: t.pop(f"{KEYS}.weight_scale_inv"), "k_proj.weight.*no scales"),
        ("fp8-block", lambda _, c: c.pop("quantization_config"), "no `quantization_config`"),
        ("awq-experts", lambda _, c: c.update(num_local_experts=4), "only some of the experts"),
        ("awq", lambda _, c: c.update(vocab_size=99), r"lm_head.weight .*\[64, 64\].*\[99, 64\]"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(tmp_path, name, damage, cause):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    tensors = load_file(folder / "model.safetensors")
    damage(tensors, config := json.loads((folder / "config.json").read_text()))
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match=cause):
        load_checkpoint(folder)


@heavy
@pytest.mark.parametrize(
    ("name", "settings", "cuda", "expected"),
    [
        ("gptq-4", {}, True, "torch"),
        ("gptq-4", {}, False, "llama"),
        ("awq", {}, False, "torch"),
        ("bnb-nf4", {}, False, "torch"),
        (None, {"quantize": "INT4"}, False, "torch"),
        (None, {"kv_cache": "fp8"}, False, "torch"),
    ],
)
def test_auto_chooses(tmp_path, monkeypatch, name, settings, cuda, expected):
    tiny.save_model(tmp_path, "llama")
    if name:
        shutil.copy(FOLDER / name / "config.json", tmp_path)
    monkeypatch.setattr(auto, "_torch_has_cuda", lambda: cuda)
    assert (
        auto.choose(ModelSpec(source=str(tmp_path), **settings), tmp_path, tmp_path)[0] == expected
    )


@heavy
@pytest.mark.parametrize(
    ("name", "backend", "label", "width"),
    [("awq", "torch", "AWQ-INT4", (0.8, 1.4)), ("ct-w4a16", "llama", "Q8_0", (1.05, 1.08))],
)
def test_a_model_is_described_before_it_loads(tmp_path, monkeypatch, name, backend, label, width):
    monkeypatch.setattr(survey, "free_cuda_memory", list)
    tiny.save_tokenizer(folder := shutil.copytree(FOLDER / name, tmp_path / name), "qwen2")
    info = survey.survey(ModelSpec(source=str(folder)), tmp_path).info
    assert (info.backend, info.quantization) == (backend, label)
    assert info.parameters == pytest.approx(39_200, rel=0.03)
    assert width[0] < info.size_bytes / info.parameters < width[1]


def test_a_27b_model_at_four_bits_is_planned_onto_a_card_of_24_gb(tmp_path, monkeypatch):
    shape = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128}
    config = transformers.Gemma3TextConfig(**shape, sliding_window=1024, dtype="bfloat16")
    config.save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path, "qwen2")
    sizes = {"q": (4096, 5376), "k": (2048, 5376), "v": (2048, 5376), "o": (5376, 4096)}
    sizes |= {"gate": (21504, 5376), "up": (21504, 5376), "down": (5376, 21504)}
    shapes = {
        f"layers.{n}.{key}_proj.weight": each for n in range(62) for key, each in sizes.items()
    }
    headers = {
        name: {"shape": each, "dtype": "BF16", "data_offsets": [0, 0]}
        for name, each in (shapes | {"embed_tokens.weight": (262208, 5376)}).items()
    }
    monkeypatch.setattr(configs, "tensor_headers", lambda _: headers)
    monkeypatch.setattr(fitting, "free_cuda_memory", lambda: [24 * 10**9])
    dense, small = (
        fitting.survey(ModelSpec(source="m", quantize=kind, host_memory="8GB"), tmp_path)
        for kind in (None, "int4")
    )
    assert dense.refusal
    assert (small.refusal or None, round(small.info.size_bytes / 1e9, 1)) == (None, 16.8)
    assert small.info.context >= 8192


@pytest.mark.parametrize("settings", [{"quantize": "fp8"}, {"kv_cache": "fp8"}])
def test_llama_names_the_setting_that_only_torch_has(settings):
    assert loader.Settings(source="a/b", **settings).only_on_torch
    with pytest.raises(ValueError, match=f'`{next(iter(settings))} = "fp8"` is for'):
        llama.Settings(source="a/b", **settings)


@heavy
def test_the_server_answers_with_one_and_tells_its_type(tmp_path):
    tiny.save_model(tmp_path / "model", "qwen3", dtype=torch.bfloat16, head_dim=16)
    WRITERS["ct-w4a16"][1](tmp_path / "model")
    settings = '[models.chat]\nsource = "model"\nbackend = "torch"\nkv_cache = "fp8"\nthreads = 1'
    with serving(tmp_path, settings) as server:
        assert chat(server, max_tokens=2).usage.completion_tokens > 0
        assert server.client.models.retrieve("chat").quantization == "INT4"

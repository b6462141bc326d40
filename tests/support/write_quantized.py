"""Writes tests/gpu/checkpoints: tiny models, quantised and packed by each format's own library.

    pip install --no-deps --target /tmp/writers auto-gptq autoawq bitsandbytes
    rm -r /tmp/writers/tests
    HF_HUB_OFFLINE=1 PYTHONPATH=/tmp/writers python -m tests.support.write_quantized

Beside each are the logits of its weights as that library unpacks them. Nothing of ours has a
part in either. The one exception is MXFP4, whose writer needs a GPU: its codes are random.
"""

import argparse
import copy
import json
import shutil
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny

FOLDER = Path(__file__).parents[1] / "gpu" / "checkpoints"
TOKENS = [5, 9, 33, 21, 60, 7, 48, 13]
_SHAPE = {"vocab_size": 64, "num_hidden_layers": 1, "intermediate_size": 96, "head_dim": 16}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_OWN = {"qwen3_moe": _EXPERTS, "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2}}


def rewrite(folder, convert, settings):
    """`convert` gives a weight's tensors by their suffix, and the weight that they stand for."""
    stored, dense = load_file(folder / "model.safetensors"), {}
    for name in list(stored):
        dense[name] = stored[name].float()
        if name.endswith("_proj.weight"):
            parts, dense[name] = convert(stored.pop(name), name)
            stored |= {
                name.removesuffix("weight") + key: t.contiguous() for key, t in parts.items()
            }
    save_file(
        {name: each.contiguous() for name, each in dense.items()}, folder / "model.safetensors"
    )
    reference = copy.deepcopy(_load(folder))
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    _set_quantization(folder, settings)
    return reference


def _set_quantization(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def _load(folder, **options):
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def compressed_tensors(folder, preset, **changes):
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model, scheme = _load(folder), copy.deepcopy(ct.preset_name_to_scheme(preset, ["Linear"]))
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            rows, groups = (*module.weight_scale.shape, 1)[:2]
            blocks = module.weight.data.view(rows, module.out_features // rows, groups, -1)
            found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
                if hasattr(module, name):
                    getattr(module, name).data.copy_(values.view_as(getattr(module, name)))
            if hasattr(module, "input_scale"):
                module.input_scale.data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    model.apply(ct.disable_quantization)
    return model


def _inner(package, name):
    """The packages themselves import parts of transformers that are gone."""
    sys.modules.setdefault(package, module_from_spec(find_spec(package)))
    return import_module(f"{package}.{name}")


def _ranges(weight, groups, bits):
    """Scales and zeros, [outputs, groups], with room for every weight and no zero of 0."""
    members = [weight.float()[:, groups == each] for each in groups.unique()]
    low, high = (torch.stack([end(m, 1) for m in members], 1) for end in (torch.amin, torch.amax))
    scales = ((high.clamp(min=0) - low.clamp(max=0)) / (2**bits - 4)).half().float()
    return scales, (-low.clamp(max=0) / scales).round() + 1


def _linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight.float()
    return linear


def gptq(folder, bits, group, reorders):
    kind = _inner("auto_gptq", "nn_modules.qlinear.qlinear_cuda").QuantLinear

    def convert(weight, name):
        outputs, inputs = weight.shape
        layer = kind(bits, group, inputs, outputs, bias=False)
        # Layers with one input have one order, and each expert's input is its own.
        random = torch.Generator().manual_seed(inputs + sum(map(ord, name.rsplit(".", 2)[0])))
        groups = layer.g_idx[torch.randperm(inputs, generator=random)] if reorders else layer.g_idx
        layer.pack(_linear(weight), *_ranges(weight, groups, bits), groups)
        return layer.state_dict() | {"scales": layer.scales.half()}, layer(torch.eye(inputs)).T

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": reorders}
    return rewrite(folder, convert, settings | {"sym": False})


def awq(folder):
    kind = _inner("awq", "modules.linear.gemm").WQLinear_GEMM
    unpack = _inner("awq", "utils.packing_utils").dequantize_gemm

    def convert(weight, name):
        scales, zeros = _ranges(weight, torch.arange(weight.shape[1]) // 32, 4)
        layer = kind.from_linear(_linear(weight), 4, 32, scales=scales.T, zeros=zeros.T)
        return layer.state_dict(), unpack(layer.qweight, layer.qzeros, scales.T, 4, 32).T

    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    return rewrite(folder, convert, settings | {"zero_point": True})


def fp8(folder, block):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = transformers.FineGrainedFP8Config(weight_block_size=block)
    operation = Fp8Quantize(SimpleNamespace(quantization_config=settings))

    def convert(weight, name):
        parts = operation.convert({name: weight})
        return {key.rpartition(".")[2]: each for key, each in parts.items()}, weight

    rewrite(folder, convert, json.loads(settings.to_json_string(use_diff=False)))
    # Without a GPU, transformers unpacks it.
    return _load(folder)


def mxfp4(folder):
    stored = load_file(folder / "model.safetensors")
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        stored[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(121, 125, groups, dtype=torch.uint8)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    _set_quantization(folder, {"quant_method": "mxfp4"})
    return _load(folder, quantization_config=transformers.Mxfp4Config(dequantize=True)).float()


def bitsandbytes(folder, **settings):
    from bitsandbytes import functional, nn

    reference = copy.deepcopy(_load(folder))
    settings = transformers.BitsAndBytesConfig(**settings)
    model = _load(folder, quantization_config=settings, device_map="cpu")
    model.save_pretrained(folder)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear4bit):
            weight = functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
        elif isinstance(module, nn.Linear8bitLt):
            weight = functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
        else:
            continue
        reference.get_submodule(name).weight.data = weight.float()
    return reference


_CT, _NF4 = compressed_tensors, {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
WRITERS = {
    "fp8-tensor": ("llama", partial(fp8, block=None)),
    "fp8-block": ("qwen3", partial(fp8, block=(16, 32))),
    "fp8-block-experts": ("qwen3_moe", partial(fp8, block=(16, 32))),
    "ct-fp8-tensor": ("llama", partial(_CT, preset="FP8")),
    "ct-fp8-channel": ("qwen2", partial(_CT, preset="FP8_DYNAMIC")),
    "ct-fp8-block": ("llama", partial(_CT, preset="FP8_BLOCK", block_structure=[16, 32])),
    "ct-w8a8": ("gemma2", partial(_CT, preset="W8A8")),
    "ct-w8a16": ("llama", partial(_CT, preset="W8A16", group_size=32)),
    "ct-w4a16": ("llama", partial(_CT, preset="W4A16", group_size=32)),
    "ct-w4a16-zeros": ("qwen2", partial(_CT, preset="W4A16_ASYM", group_size=32)),
    "awq": ("qwen2", awq),
    "awq-experts": ("qwen3_moe", awq),
    "gptq-4": ("llama", partial(gptq, bits=4, group=64, reorders=False)),
    "gptq-8": ("llama", partial(gptq, bits=8, group=-1, reorders=False)),
    "gptq-reordered-experts": ("qwen3_moe", partial(gptq, bits=4, group=16, reorders=True)),
    "gptq-reordered": ("qwen3", partial(gptq, bits=4, group=32, reorders=True)),
    "mxfp4": ("gpt_oss", mxfp4),
    "bnb-nf4": ("qwen3", partial(bitsandbytes, load_in_4bit=True, **_NF4)),
    "bnb-fp4": ("llama", partial(bitsandbytes, load_in_4bit=True)),
    "bnb-int8": ("qwen2", partial(bitsandbytes, load_in_8bit=True)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=WRITERS)
    parser.add_argument("--model", help="one to quantise in place of the tiny ones")
    parser.add_argument("--output", type=Path, default=FOLDER)
    given = parser.parse_args()
    for name in given.names:
        model_type, write = WRITERS[name]
        shutil.rmtree(folder := given.output / name, ignore_errors=True)
        if given.model:
            model = _load(given.model)
            transformers.AutoTokenizer.from_pretrained(given.model).save_pretrained(folder)
        else:
            shape = _SHAPE | _OWN.get(model_type, {})
            model = tiny.random_model(model_type, torch.bfloat16, **shape)
        model.to(torch.bfloat16).save_pretrained(folder)
        np.save(folder / "logits.npy", tiny.reference_logits(write(folder), TOKENS))
        (folder / "generation_config.json").unlink()


if __name__ == "__main__":
    main()

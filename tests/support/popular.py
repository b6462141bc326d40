"""GGUF files in the shapes of popular models, with holes for weights: they take no room on disk."""

import math
import os
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter

from tests.support.tiny_gguf import _write_vocabulary


class Design(NamedTuple):
    architecture: str
    context: int
    vocabulary: int
    width: int
    numbers: dict
    # Tensors' shapes, outermost first. The pattern repeats over `depth` layers.
    pattern: list[dict]
    depth: int
    tied: bool = False


def _norms(width, *names):
    return {f"{name}_norm.weight": (width,) for name in names}


def _attention(width, heads, kv_heads, size, queries=1):
    shapes = {"q": (queries * heads * size, width), "output": (width, heads * size)}
    shapes |= dict.fromkeys("kv", (kv_heads * size, width))
    numbers = {"head_count": heads, "head_count_kv": kv_heads}
    numbers |= {"key_length": size, "value_length": size}
    tensors = {f"attn_{name}.weight": shape for name, shape in shapes.items()}
    return {f"attention.{k}": v for k, v in numbers.items()}, tensors | _norms(width, "attn")


def _feed_forward(width, inner, experts=(), suffix=""):
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {f"ffn_{name}{suffix}.weight": (*experts, *shape) for name, shape in shapes.items()}


def _mixture(width, inner, count, used):
    numbers = {"expert_count": count, "expert_used_count": used, "feed_forward_length": inner}
    tensors = _feed_forward(width, inner, [count], "_exps")
    numbers["expert_feed_forward_length"] = inner
    return numbers, tensors | {"ffn_gate_inp.weight": (count, width)}


def llama(depth, width, heads, inner, vocabulary=128_256, context=131_072, kv_heads=8):
    numbers, layer = _attention(width, heads, kv_heads, width // heads)
    layer |= _feed_forward(width, inner) | _norms(width, "ffn")
    numbers["feed_forward_length"] = inner
    return Design("llama", context, vocabulary, width, numbers, [layer], depth)


def gemma3(depth, width, heads, kv_heads, size, inner, window=1024):
    numbers, layer = _attention(width, heads, kv_heads, size)
    layer |= _feed_forward(width, inner) | _norms(width, "ffn", "post_attention", "post_ffw")
    numbers |= {"feed_forward_length": inner, "attention.sliding_window": window}
    layer |= _norms(size, "attn_q", "attn_k")
    return Design("gemma3", 131_072, 262_208, width, numbers, [layer], depth, tied=True)


def qwen3_moe(depth, width, heads, inner, experts):
    (numbers, layer), (more, mixture) = (
        _attention(width, heads, 4, 128),
        _mixture(width, inner, experts, 8),
    )
    layer |= mixture | _norms(width, "ffn") | _norms(128, "attn_q", "attn_k")
    return Design("qwen3moe", 262_144, 151_936, width, numbers | more, [layer], depth)


def gpt_oss(depth, experts):
    (numbers, layer), (more, mixture) = (
        _attention(2880, 64, 8, 64),
        _mixture(2880, 2880, experts, 4),
    )
    layer |= mixture | _norms(2880, "post_attention") | {"attn_sinks.weight": (64,)}
    layer |= {f"ffn_{name}_exps.bias": (experts, 2880) for name in ("gate", "up", "down")}
    layer |= {"attn_output.bias": (2880,), "ffn_gate_inp.bias": (experts,)}
    numbers |= more | {"attention.sliding_window": 128}
    return Design("gpt-oss", 131_072, 201_088, 2880, numbers, [layer], depth)


def latent(depth, width, heads, inner, experts):
    """DeepSeek's attention, which caches 576 numbers a token whatever its heads."""
    numbers, layer = _mixture(width, inner, experts, 4)
    layer |= _feed_forward(width, inner, suffix="_shexp") | _norms(width, "attn", "ffn")
    shapes = {"q_a": (768, width), "q_b": (heads * 256, 768), "kv_a_mqa": (576, width)}
    shapes |= {"k_b": (heads, 512, 192), "v_b": (heads, 256, 512), "output": (width, heads * 256)}
    shapes |= {"q_a_norm": (768,), "kv_a_norm": (512,)}
    layer |= {f"attn_{name}.weight": shape for name, shape in shapes.items()}
    sizes = {"head_count": heads, "head_count_kv": 1, "q_lora_rank": 768, "kv_lora_rank": 512}
    sizes |= {"key_length": 576, "value_length": 512}
    sizes |= {"key_length_mla": 256, "value_length_mla": 256}
    numbers |= {f"attention.{name}": size for name, size in sizes.items()}
    numbers |= {"expert_shared_count": 1, "rope.dimension_count": 64, "expert_gating_func": 2}
    return Design("deepseek2", 202_752, 154_880, width, numbers, [layer], depth)


def qwen35(depth, width, heads, kv_heads, value_heads, inner):
    """Three recurrent layers to each one of attention."""
    numbers, full = _attention(width, heads, kv_heads, 256, queries=2)
    values, both = value_heads * 128, (32 + value_heads) * 128
    shapes = {"attn_qkv": (both, width), "attn_gate": (values, width), "ssm_conv1d": (both, 4)}
    shapes |= dict.fromkeys(("ssm_beta", "ssm_alpha"), (value_heads, width))
    shapes |= {"ssm_norm": (128,), "ssm_out": (width, values)}
    recurrent = {f"{name}.weight": shape for name, shape in shapes.items()}
    recurrent |= dict.fromkeys(("ssm_dt.bias", "ssm_a"), (value_heads,))
    rest = _feed_forward(width, inner) | _norms(width, "attn", "post_attention")
    numbers |= {"feed_forward_length": inner, "rope.dimension_sections": [11, 11, 10, 0]}
    numbers |= {"ssm.conv_kernel": 4, "ssm.inner_size": values, "ssm.state_size": 128}
    numbers |= {"ssm.time_step_rank": value_heads, "ssm.group_count": 16}
    numbers |= {"rope.dimension_count": 64}
    pattern = [*[recurrent | rest] * 3, full | rest | _norms(256, "attn_q", "attn_k")]
    return Design("qwen35", 262_144, 248_320, width, numbers, pattern, depth)


def mamba(depth, width):
    inner, rank = 2 * width, width // 16
    shapes = {"in": (2 * inner, width), "conv1d": (inner, 4), "x": (rank + 32, inner)}
    shapes |= {"dt": (inner, rank), "out": (width, inner)}
    layer = {f"ssm_{name}.weight": shape for name, shape in shapes.items()} | _norms(width, "attn")
    layer |= dict.fromkeys(("ssm_conv1d.bias", "ssm_dt.bias", "ssm_d"), (inner,))
    numbers = {"conv_kernel": 4, "inner_size": inner, "state_size": 16, "time_step_rank": rank}
    numbers = {f"ssm.{name}": size for name, size in numbers.items()}
    return Design("mamba", 2**20, 65_024, width, numbers, [layer | {"ssm_a": (inner, 16)}], depth)


POPULAR = {
    "Llama-3.1-8B": llama(32, 4096, 32, 14_336),
    "Llama-3.3-70B": llama(80, 8192, 64, 28_672),
    "Gemma-3-4B": gemma3(34, 2560, 8, 4, 256, 10_240),
    "Gemma-3-27B": gemma3(62, 5376, 32, 16, 128, 21_504),
    "gpt-oss-20b": gpt_oss(24, 32),
    "gpt-oss-120b": gpt_oss(36, 128),
    "Qwen3-Coder-30B-A3B": qwen3_moe(48, 2048, 32, 768, 128),
    "GLM-4.7-Flash": latent(47, 2048, 20, 1536, 64),
    "Qwen3.5-27B": qwen35(64, 5120, 24, 4, 48, 17_408),
    "Falcon-Mamba-7B": mamba(64, 4096),
}


def write_hollow(path, design, *, runs=False):
    """Its weights are zeros, at 4.5 bits. One that `runs` has a tokenizer, with few tokens."""
    writer = GGUFWriter(path, design.architecture)
    vocabulary = _write_vocabulary(writer) if runs else design.vocabulary
    if not runs:
        writer.add_tokenizer_model("none")
    numbers = {"context_length": design.context, "embedding_length": design.width}
    numbers |= {"block_count": design.depth, "vocab_size": vocabulary}
    for key, value in (numbers | design.numbers).items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{design.architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    tables = ["token_embd.weight", *["output.weight"] * (not design.tied)]
    shapes = dict.fromkeys(tables, (vocabulary, design.width)) | _norms(design.width, "output")
    for at in range(design.depth):
        layer = design.pattern[at % len(design.pattern)]
        shapes |= {f"blk.{at}.{name}": shape for name, shape in layer.items()}
    total = sum(_declare(writer, name, shape) for name, shape in shapes.items())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + writer.data_alignment + total)
    return path


def _declare(writer, name, shape):
    is_matrix = len(shape) > 1 and shape[-1] % 32 == 0 and not name.endswith("bias")
    kind = GGMLQuantizationType.Q4_0 if is_matrix else GGMLQuantizationType.F32
    block, block_bytes = GGML_QUANT_SIZES[kind]
    size = math.prod(shape) // block * block_bytes
    writer.add_tensor_info(name, shape, np.float32, size, raw_dtype=kind)
    return writer.ggml_pad(size, writer.data_alignment)

"""A tiny random DeepSeek V4, whose compressed cache is unlike any other in libllama."""

import numpy as np
from gguf import GGUFWriter

from backends.llamacpp.model import GGUFModel
from backends.llamacpp.runtime import LlamaRuntime
from backends.spec import ModelSpec
from tests.support.tiny_gguf import _write_vocabulary

_RATIOS = [0, 4, 128]
_SETTINGS = {
    "context_length": 512,
    "embedding_length": 64,
    "block_count": len(_RATIOS),
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
    # libllama divides by zero if these equal the indexer's.
    "attention.key_length": 32,
    "attention.value_length": 32,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.q_lora_rank": 32,
    "attention.sliding_window": 8,
    "attention.indexer.head_count": 2,
    "attention.indexer.key_length": 64,
    "attention.indexer.top_k": 512,
    "attention.output_group_count": 1,
    "attention.output_lora_rank": 32,
    "attention.compress_rope_freq_base": 10000.0,
    "attention.compress_ratios": _RATIOS,
    "rope.dimension_count": 16,
    "expert_count": 2,
    "expert_used_count": 2,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 32,
    "expert_gating_func": 4,
    "expert_weights_scale": 1.0,
    "expert_weights_norm": True,
    "swiglu_clamp_exp": 10.0,
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6,
    "hash_layer_count": 0,
}


def _mixer(name, rows, scales):
    return {f"{name}_fn": (rows, 256), f"{name}_base": (rows,), f"{name}_scale": (scales,)}


def _compressor(name, ratio, head):
    width = 2 * head if ratio == 4 else head
    shapes = {"kv": (width, 64), "gate": (width, 64), "ape": (ratio, width), "norm": (head,)}
    return {f"{name}_compressor_{part}": shape for part, shape in shapes.items()}


def _layer(ratio):
    shapes = {"attn_norm": (64,), "attn_sinks": (2,), "attn_kv": (32, 64), "attn_kv_a_norm": (32,)}
    shapes |= {"attn_q_a": (32, 64), "attn_q_a_norm": (32,), "attn_q_b": (64, 32)}
    shapes |= {"attn_output_a": (32, 64), "attn_output_b": (64, 32)}
    shapes |= {"ffn_norm": (64,), "ffn_gate_inp": (2, 64)}
    for part, shape in {"gate": (32, 64), "up": (32, 64), "down": (64, 32)}.items():
        shapes |= {f"ffn_{part}_exps": (2, *shape), f"ffn_{part}_shexp": shape}
    shapes |= _mixer("hc_attn", 24, 3) | _mixer("hc_ffn", 24, 3)
    if ratio:
        shapes |= _compressor("attn", ratio, 32)
    if ratio == 4:
        shapes |= {"indexer.proj": (2, 64), "indexer.attn_q_b": (128, 32)}
        shapes |= _compressor("indexer", ratio, 64)
    return {f"{name}.weight": shape for name, shape in shapes.items()} | {"exp_probs_b.bias": (2,)}


def deepseek_runtime(folder, capacity):
    writer = GGUFWriter(path := folder / "deepseek.gguf", "deepseek4")
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
    for key, value in _SETTINGS.items():
        adders.get(type(value), writer.add_array)(f"deepseek4.{key}", value)
    size = _write_vocabulary(writer)
    ends = {"token_embd": (size, 64), "output": (size, 64), "output_norm": (64,)}
    shapes = {f"{name}.weight": shape for name, shape in (ends | _mixer("output_hc", 4, 1)).items()}
    for index, ratio in enumerate(_RATIOS):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in _layer(ratio).items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal("norm" in name, 0.1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    spec = ModelSpec(source="a", cache_tokens=capacity, max_running=4, batch_tokens=64, threads=1)
    return LlamaRuntime(GGUFModel(path), spec, capacity)

"""Tiny random GGUF files, one for each kind of cache that libllama has."""

import numpy as np
from gguf import GGUFWriter, TokenType

from tests.support.scripted import TEMPLATE

_ATTENTION = {
    "attn_q.weight": (64, 64),
    "attn_k.weight": (32, 64),
    "attn_v.weight": (32, 64),
    "attn_output.weight": (64, 64),
    "attn_q_norm.weight": (16,),
    "attn_k_norm.weight": (16,),
}
_FEED_FORWARD = {
    "ffn_norm.weight": (64,),
    "ffn_gate.weight": (96, 64),
    "ffn_up.weight": (96, 64),
    "ffn_down.weight": (64, 96),
}
_MAMBA = {
    "ssm_in.weight": (256, 64),
    "ssm_conv1d.weight": (128, 4),
    "ssm_conv1d.bias": (128,),
    "ssm_x.weight": (36, 128),
    "ssm_dt.weight": (128, 4),
    "ssm_dt.bias": (128,),
    "ssm_a": (128, 16),
    "ssm_d": (128,),
    "ssm_out.weight": (64, 128),
}
_SHORT_CONVOLUTION = {
    "shortconv.conv.weight": (64, 3),
    "shortconv.in_proj.weight": (192, 64),
    "shortconv.out_proj.weight": (64, 64),
}
_GEMMA = (
    _ATTENTION
    | _FEED_FORWARD
    | {"post_attention_norm.weight": (64,), "post_ffw_norm.weight": (64,)}
)
_QWEN35 = {**_FEED_FORWARD, "post_attention_norm.weight": (64,)}
del _QWEN35["ffn_norm.weight"]
_GATED_DELTA_NET = {
    "attn_qkv.weight": (128, 64),
    "attn_gate.weight": (64, 64),
    "ssm_conv1d.weight": (128, 4),
    "ssm_dt.bias": (4,),
    "ssm_a": (4,),
    "ssm_beta.weight": (4, 64),
    "ssm_alpha.weight": (4, 64),
    "ssm_norm.weight": (16,),
    "ssm_out.weight": (64, 64),
}
_HEADS = {"attention.head_count": 4, "attention.head_count_kv": 2, "feed_forward_length": 96}
# For each kind of cache: the architecture, its hyperparameters and its layers.
GGUF_KINDS = {
    "full": ("qwen3", _HEADS, [_ATTENTION | _FEED_FORWARD] * 2),
    "window": ("gemma3", _HEADS | {"attention.sliding_window": 8}, [_GEMMA] * 6),
    "recurrent": (
        "mamba",
        {
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 128,
            "ssm.state_size": 16,
            "ssm.time_step_rank": 4,
        },
        [_MAMBA] * 2,
    ),
    "hybrid": (
        "lfm2",
        _HEADS | {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3},
        [_SHORT_CONVOLUTION | _FEED_FORWARD, _ATTENTION | _FEED_FORWARD],
    ),
    "delta-hybrid": (
        "qwen35",
        _HEADS
        | {
            "full_attention_interval": 2,
            "rope.dimension_count": 8,
            "rope.dimension_sections": [2, 1, 1, 0],
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 64,
            "ssm.state_size": 16,
            "ssm.time_step_rank": 4,
            "ssm.group_count": 2,
        },
        [_GATED_DELTA_NET | _QWEN35, _ATTENTION | {"attn_q.weight": (128, 64)} | _QWEN35],
    ),
}
_QWEN4 = {
    f"{name}.weight": shape
    for name, shape in {
        **{f"hc_{part}_norm": (2, 64) for part in ("attn", "ffn")},
        **{f"hc_{part}_up": (128, 8) for part in ("attn", "ffn")},
        **{f"hc_{part}_down_inject": (10, 128) for part in ("attn", "ffn")},
        **{f"ffn_{part}_exps": (2, 64, 64) for part in ("gate", "up", "down")},
        **{f"ffn_{part}_shexp": (64, 64) for part in ("gate", "up", "down")},
        "ffn_gate_inp": (2, 64),
        "ffn_gate_inp_shexp": (64,),
    }.items()
}
_INDEXER = {"indexer.q_proj.weight": (512, 64), "indexer.k_proj.weight": (32, 64)}
_INDEXER |= {"indexer.q_norm.weight": (32,), "indexer.k_norm.weight": (32,)}
SEEING_KINDS = {
    "mrope": (
        "qwen3vl",
        _HEADS | {"rope.dimension_sections": [4, 2, 2, 0], "n_deepstack_layers": 1},
        GGUF_KINDS["full"][2],
    ),
}
RARE_KINDS = {
    "window-hybrid": (
        "lfm2",
        GGUF_KINDS["hybrid"][1] | {"attention.sliding_window": 8},
        GGUF_KINDS["hybrid"][2],
    ),
    # Attention picks blocks of four tokens, by keys that the cache pools.
    "pooled-hybrid": (
        "qwen4exp",
        GGUF_KINDS["delta-hybrid"][1]
        | {
            "attention.compress_ratios": [0, 4],
            # With few heads, many blocks would tie at a score of 0.
            "attention.indexer.head_count": 16,
            "attention.indexer.key_length": 32,
            "attention.indexer.top_k": 32,
            "expert_count": 2,
            "expert_used_count": 2,
            "expert_feed_forward_length": 64,
            "expert_shared_feed_forward_length": 64,
            "hyper_connection.count": 2,
            "hyper_connection.low_rank": 8,
        },
        [_GATED_DELTA_NET | _QWEN4, _ATTENTION | {"attn_q.weight": (128, 64)} | _INDEXER | _QWEN4],
    ),
}
# The tensors between the last layer and the output.
_ENDINGS = {
    "lfm2": {"token_embd_norm.weight": (64,)},
    "qwen4exp": {
        "output_hc_norm.weight": (2, 64),
        "output_hc_down.weight": (8, 128),
        "output_hc_up.weight": (128, 8),
    },
}
GGUF_CONTROL = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
GGUF_CONTROL += ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


def write_gguf(path, kind="full", split_tensors=0, template=TEMPLATE, context=512):
    """A GGUF file as another converter would write it: no tokenizer but libllama's."""
    architecture, numbers, layers = (GGUF_KINDS | RARE_KINDS | SEEING_KINDS)[kind]
    writer = GGUFWriter(path, architecture, split_max_tensors=split_tensors)
    common = {"context_length": context, "embedding_length": 64, "block_count": len(layers)}
    for key, value in (common | numbers).items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_float32("general.sampling.temp", 0.5)
    if template:
        writer.add_chat_template(template)
    size = _write_vocabulary(writer)
    shapes = {"token_embd.weight": (size, 64), "output.weight": (size, 64)}
    shapes |= _ENDINGS.get(architecture, {"output_norm.weight": (64,)})
    norm = {} if architecture == "qwen4exp" else {"attn_norm.weight": (64,)}
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in (layer | norm).items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.normal(1 if "norm" in name else 0, 0.2, shape).astype(np.float32)
        writer.add_tensor(name, -np.abs(values) if name.endswith("ssm_a") else values)
    return _finish(writer, path)


def write_codeshell(path):
    """In float16. Its only table of tokens is the output matrix."""
    writer, random = GGUFWriter(path, "codeshell"), np.random.default_rng(0)
    numbers = {"context_length": 512, "embedding_length": 64, "block_count": 1} | _HEADS
    for key, value in numbers.items():
        writer.add_uint32(f"codeshell.{key}", value)
    writer.add_layer_norm_eps(1e-5)
    layer = {"attn_norm": (64,), "attn_qkv": (128, 64), "attn_output": (64, 64)}
    layer |= {"ffn_norm": (64,), "ffn_up": (96, 64), "ffn_down": (64, 96)}
    shapes = {"output": (_write_vocabulary(writer), 64), "output_norm": (64,)}
    for name, shape in (shapes | {f"blk.0.{name}": layer[name] for name in layer}).items():
        kind = np.float16 if len(shape) > 1 else np.float32
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.2, shape).astype(kind))
        if name != "output":
            writer.add_tensor(f"{name}.bias", np.zeros(shape[0], np.float32))
    return _finish(writer, path)


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _write_vocabulary(writer):
    words = ["▁", *"abcdefghijklmnopqrstuvwxyz", "▁a", "he", "▁t", "▁the"]
    types = [TokenType.UNKNOWN] + [TokenType.CONTROL] * (len(GGUF_CONTROL) - 1)
    types += [TokenType.BYTE] * 256 + [TokenType.NORMAL] * len(words)
    tokens = [*GGUF_CONTROL, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(list(map(int, types)))
    writer.add_token_scores([-float(index) for index in range(len(tokens))])
    return len(tokens)

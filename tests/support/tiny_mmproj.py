"""Tiny random projectors for the models of `tiny_gguf`, one for each way of placing an image."""

import numpy as np
from gguf import GGUFWriter

WIDTH, PATCH = 32, 4


def _linear(name, rows, columns):
    return {f"{name}.weight": (rows, columns), f"{name}.bias": (rows,)}


def _norm(name, width=WIDTH):
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


_COMMON = {
    "v.patch_embd.weight": (WIDTH, 3, PATCH, PATCH),
    "v.patch_embd.bias": (WIDTH,),
    "v.position_embd.weight": (64, WIDTH),
    **_norm("v.blk.0.ln1") | _norm("v.blk.0.ln2") | _norm("v.post_ln"),
    **_linear("v.blk.0.attn_out", WIDTH, WIDTH),
    **_linear("v.blk.0.ffn_up", 48, WIDTH) | _linear("v.blk.0.ffn_down", WIDTH, 48),
}
_SIGLIP = {k: v for part in "qkv" for k, v in _linear(f"v.blk.0.attn_{part}", WIDTH, WIDTH).items()}
_QWEN = {
    "v.patch_embd.weight.1": (WIDTH, 3, PATCH, PATCH),
    **_linear("v.blk.0.attn_qkv", 3 * WIDTH, WIDTH),
    **_linear("mm.0", 64, 4 * WIDTH) | _linear("mm.2", 64, 64),
}
_DEEP_STACK = _norm("v.deepstack.0.norm", 4 * WIDTH) | _linear("v.deepstack.0.fc1", 64, 4 * WIDTH)
_DEEP_STACK |= _linear("v.deepstack.0.fc2", 64, 64)
_GEMMA = {"mm.input_projection.weight": (WIDTH, 64), "mm.soft_emb_norm.weight": (WIDTH,)}
# For each: its type in libmtmd, and its own tensors.
PROJECTORS = {
    # A token for each 8 by 8 pixels.
    "qwen": ("qwen3vl_merger", _QWEN),
    # Each embedding has a second part, which is added after the first layer.
    "qwen-deep": ("qwen3vl_merger", _QWEN | _DEEP_STACK),
    # 16 tokens for any picture, which attend both ways.
    "gemma": ("gemma3", _SIGLIP | _GEMMA),
}


def write_mmproj(path, kind="qwen"):
    name, tensors = PROJECTORS[kind]
    writer = GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", name)
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    numbers = {"embedding_length": WIDTH, "feed_forward_length": 48, "block_count": 1}
    numbers |= {"projection_dim": 64, "image_size": 8 * PATCH, "patch_size": PATCH}
    for key, value in (numbers | {"attention.head_count": 2, "projector.scale_factor": 2}).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    random = np.random.default_rng(1)
    for name, shape in (_COMMON | tensors).items():
        is_scale = len(shape) == 1 and name.endswith("weight")
        writer.add_tensor(name, random.normal(int(is_scale), 0.2, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

"""Torch runtimes over tiny models. Like the GPU tests, this needs only torch and transformers."""

import numpy as np
import torch

from backends.engine.runtime import Chunk
from backends.pytorch.preparation import check_config, prepare
from backends.pytorch.runtime import Limits, TorchRuntime

CAPACITY = 256
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

_WINDOW = {"head_dim": 16, "sliding_window": 8}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"head_dim": 24, "sliding_window": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "gemma2": _WINDOW | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 300},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}


def runtime_of(model, path="sdpa", capacity=CAPACITY, context=CAPACITY, fuse=True, kv_cache="auto"):
    check_config(model.config)
    layers = prepare(model, context, fuse=fuse)
    runtime = TorchRuntime(model, layers, Limits(context, capacity, 4, 64, kv_cache))
    runtime.use(path)
    return runtime


def worst_error(runtime, reference, length):
    """Batched, chunked and forked logits against `reference`'s for each whole sequence."""
    random = np.random.default_rng(0)
    first, second, tail = random.integers(10, 400, (3, length)).tolist()
    cut = length - 9
    sequences = [first, second, first[:cut] + tail[:9], first[: cut + 2] + tail[2:9]]
    expected = [reference(tokens) for tokens in sequences]
    done, errors = [0, 0, cut, cut + 2], []

    def step(*counts):
        chunks = [
            Chunk(slot, done[slot], sequences[slot][done[slot] : done[slot] + count], count)
            for slot, count in enumerate(counts)
            if count
        ]
        wanted = np.vstack([expected[c.slot][c.start : c.start + c.rows] for c in chunks])
        actual = runtime.forward(chunks).float().cpu().numpy()
        errors.append(np.abs(actual - wanted).max() / wanted.std())
        for chunk in chunks:
            done[chunk.slot] += chunk.rows

    step(length // 2, 5)
    step(length - 4 - length // 2, 1)
    runtime.fork(0, 2, cut)
    runtime.fork(0, 3, cut + 2)
    step(1, 3, 5, 1)
    step(1, 1, 1)
    step(1, 1, 1, 1)
    step(1)
    return np.max(errors)

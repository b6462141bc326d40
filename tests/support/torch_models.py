"""Torch runtimes over tiny models. Like the GPU tests, this needs only torch and transformers."""

import copy

import numpy as np
import torch
import transformers

from backends.engine.runtime import Chunk
from backends.pytorch.preparation import prepare
from backends.pytorch.runtime import Limits, TorchRuntime
from backends.pytorch.screening import causal_class, check_config
from tests.support import tiny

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

_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
_DELTA = _HYBRID | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 32}
_MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 12, "mamba_chunk_size": 16}
_CONV = {"layer_types": ["conv", "full_attention"]}
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
}
RECURRENT = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _SHARED_EXPERT,
    "qwen3_next": _DELTA | _SHARED_EXPERT,
    "lfm2": _CONV | {"conv_bias": True},
    "lfm2_moe": _CONV | _EXPERTS | {"num_dense_layers": 1},
    "mamba2": {"num_heads": 4, "head_dim": 32, "n_groups": 2, "state_size": 12, "chunk_size": 16},
    "granitemoehybrid": _HYBRID | _MAMBA | {"num_local_experts": 3, "shared_intermediate_size": 32},
    "nemotron_h": {
        "hybrid_override_pattern": "ME*-",
        "num_hidden_layers": 4,
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 12,
        "n_groups": 2,
        "chunk_size": 16,
        "time_step_limit": (0.01, 0.5),
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA
    | {"mamba_d_ssm": 64, "mamba_rms_norm": True, "ssm_multipliers": [0.5, 2.0, 1.5, 0.7, 1.2]},
}
SPARSE = {
    "gpt_oss": _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _EXPERTS | {"head_dim": 16},
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_SIGLIP = _TOWER | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
# The settings of the language model, and of the tower.
WRAPPED = {
    "mistral3": ({"model_type": "mistral", "head_dim": 16, "sliding_window": None}, _SIGLIP),
    "qwen3_vl": (_MROPE | {"head_dim": 16}, _QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (_DELTA, _QWEN_TOWER),
    "gemma3": (ARCHITECTURES["gemma3_text"], _SIGLIP),
    "idefics3": ({"model_type": "llama"}, _SIGLIP),
}


def model_of(name, **settings):
    """A tiny random model from any of the tables above."""
    if name not in WRAPPED:
        return tiny.random_model(name, **(ARCHITECTURES | RECURRENT | SPARSE)[name] | settings)
    text, tower = copy.deepcopy(WRAPPED[name])
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        name, text_config=tiny.SHAPE | text | settings, vision_config=tower, initializer_range=0.15
    )
    model = causal_class(config).from_config(config, attn_implementation="eager")
    return model.eval().requires_grad_(False)


def runtime_of(
    model,
    path="sdpa",
    capacity=CAPACITY,
    context=CAPACITY,
    fuse=True,
    kv_cache="auto",
    windows=None,
):
    """`windows` is the size of a pool for the sliding-window layers alone."""
    check_config(model.config)
    layers = prepare(model, context, fuse=fuse)
    runtime = TorchRuntime(
        model, layers, Limits(context, capacity, 4, 64, kv_cache, windows, 10**8)
    )
    runtime.use(path)
    return runtime


def logit_error(actual, wanted):
    return np.abs(actual - wanted).max() / wanted.std()


def logprob_error(actual, wanted):
    actual, wanted = (torch.from_numpy(each).log_softmax(-1) for each in (actual, wanted))
    return (actual - wanted).abs().max().item()


def worst_error(runtime, reference, length, measure=logit_error):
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
        errors.append(measure(actual, wanted))
        for chunk in chunks:
            done[chunk.slot] += chunk.rows

    step(length // 2, 5)
    if runtime.rewinds:
        step(length - 4 - length // 2, 1)
        runtime.fork(0, 2, cut)
        runtime.fork(0, 3, cut + 2)
    else:
        step(cut - length // 2, 1)
        checkpoint = runtime.checkpoint(0)
        step(2)
        runtime.fork(0, 3, cut + 2)
        step(3)
        runtime.resume(0, 2, cut, checkpoint)
    step(1, 3, 5, 1)
    step(1, 1, 1)
    step(1, 1, 1, 1)
    step(1)
    return np.max(errors)

"""Writes a `config.json` as GGUF hyperparameters, and refuses what libllama would get wrong."""

import math
from typing import Any

import numpy as np
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType

from backends.artifacts.checkpoint import Checkpoint
from backends.engine.sampler import Floats
from backends.errors import LoadError
from backends.llamacpp.convert.settings import unknown_setting

Config = dict[str, Any]

_ARCHITECTURES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "bert": MODEL_ARCH.BERT,
}
# The values that libllama's graphs assume. An absent key means the first.
_DECODER_ASSUMPTIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "partial_rotary_factor": (1.0,),
}
_BERT_ASSUMPTIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("gelu", "gelu_new", "gelu_pytorch_tanh"),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
}
_BERT_FAMILY = ("bert", "roberta", "xlm-roberta", "camembert")
_ROPE_FIELDS = {
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "partial_rotary_factor"),
}


class UnsupportedError(LoadError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"cannot convert {what}. Serve a GGUF repo of it (owner/name-GGUF:Q4_K_M) if there "
            "is one, or try the torch backend"
        )


def architecture_of(config: Config) -> MODEL_ARCH:
    return _ARCHITECTURES[config["model_type"]]


def obstacle(checkpoint: Checkpoint) -> str | None:
    """What keeps our converter from this model. The list of what it takes does not grow."""
    config, folder = checkpoint.config, checkpoint.folder
    if (kind := config.get("model_type")) not in _ARCHITECTURES:
        return f"the architecture {kind!r}"
    check_graph(config)
    for name in config.get("architectures") or []:
        endings = ("ForCausalLM", "ForMaskedLM", "ForPreTraining", "Model")
        if not (
            name.lower().startswith(kind) and (checkpoint.is_reranker or name.endswith(endings))
        ):
            return f"a {name}"
    if key := unknown_setting(config) or min(_rope(config).keys() - _ROPE_FIELDS, default=None):
        return f"a model with the setting `{key}`"
    if not (folder / "tokenizer.json").exists():
        return "a model without tokenizer.json"
    if any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("model*.safetensors")):
        return "pickled weights"
    return None


def check_graph(config: Config) -> None:
    """Refuses what libllama would compute wrongly, whichever converter wrote the file."""
    kind = config.get("model_type")
    if kind not in (*_ARCHITECTURES, *_BERT_FAMILY):
        return
    assumptions = _BERT_ASSUMPTIONS if kind in _BERT_FAMILY else _DECODER_ASSUMPTIONS
    settings = config | (rope := _rope(config))
    for key, allowed in assumptions.items():
        if settings.get(key, allowed[0]) not in allowed:
            raise UnsupportedError(f"a model with {key} = {settings[key]!r}")
    # Dynamic scaling only begins past `max_position_embeddings`, where the context ends.
    is_plain = rope["rope_type"] in ("default", "dynamic", "linear", "yarn")
    if not (is_plain or rope_divisors(config) is not None) or "mscale" in rope:
        raise UnsupportedError(f"a model with RoPE settings {rope}")


def exact_context(config: Config) -> int | None:
    """For the architectures that both converters know."""
    return _context_length(config) if config.get("model_type") in _ARCHITECTURES else None


def head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def write_hyperparameters(writer: GGUFWriter, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_context_length(_context_length(config))
    if config["model_type"] == "bert":
        writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
        writer.add_causal_attention(False)
        writer.add_token_type_count(config.get("type_vocab_size", 2))
        return
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    _write_rope(writer, config)


def _context_length(config: Config) -> int:
    length = config["max_position_embeddings"]
    rope = _rope(config)
    if rope["rope_type"] == "yarn":
        length = max(length, int(rope["factor"] * _original_length(config)))
    # libllama runs these architectures with full attention, which is exact up to the window.
    if config.get("sliding_window") and config.get(
        "use_sliding_window", config["model_type"] == "mistral"
    ):
        length = min(length, config["sliding_window"])
    return int(length)


def _rope(config: Config) -> Config:
    """transformers 5 keeps in `rope_parameters` what 4 kept in two other keys."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    defaults = {
        "rope_theta": config.get("rope_theta", 1e4),
        "rope_type": rope.get("type", "default"),
    }
    return defaults | rope


def _original_length(config: Config) -> int:
    original = _rope(config).get("original_max_position_embeddings")
    return int(original or config["max_position_embeddings"])


def _write_rope(writer: GGUFWriter, config: Config) -> None:
    rope = _rope(config)
    writer.add_rope_dimension_count(head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(_original_length(config))


def rope_divisors(config: Config) -> Floats | None:
    """Llama 3.1 slows its long wavelengths by `factor`, keeps the short, and blends between."""
    rope = _rope(config)
    if rope["rope_type"] != "llama3" or config["model_type"] not in ("llama", "mistral"):
        return None
    size = head_size(config)
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    turns = _original_length(config) / wavelengths
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0.0, 1.0])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)

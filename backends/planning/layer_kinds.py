"""What each layer of a transformers config keeps: keys and values, a window of them, or a state.

Files spell this in many ways, which transformers reads only once torch is imported.
"""

from typing import Any, Literal

# Falcon-H1's layers have attention and a state side by side.
Kind = Literal["attention", "window", "state", "both", "nothing"]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("linear_attention", "conv", "mamba", "M"), "state"),
    **dict.fromkeys(("mlp", "moe", "-", "E"), "nothing"),
    "sliding_attention": "window",
}
_ALL_ALIKE: dict[str, Kind] = {"mamba2": "state", "falcon_h1": "both"}
# Every layer is of the first kind, but for one of attention in each so many.
_PERIODIC: dict[str, tuple[Kind, str, int]] = {
    "gemma2": ("window", "sliding_window_pattern", 2),
    "gemma3_text": ("window", "sliding_window_pattern", 6),
    "qwen3_next": ("state", "full_attention_interval", 4),
}


def first(config: dict[str, Any], *names: str) -> int:
    return next((value for name in names if isinstance(value := config.get(name), int)), 0)


def layer_kinds(config: dict[str, Any]) -> list[Kind]:
    family, count = config.get("model_type", ""), first(config, "num_hidden_layers", "n_layer") or 1
    if family in _ALL_ALIKE:
        return [_ALL_ALIKE[family]] * count
    for name in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if config.get(name):
            return [_KINDS.get(kind, "attention") for kind in config[name]]
    if attending := config.get("full_attn_idxs") or config.get("attn_layer_indices"):
        return ["attention" if at in attending else "state" for at in range(count)]
    if family in _PERIODIC:
        usual, name, period = _PERIODIC[family]
        period = first(config, name) or period
        return [usual if (at + 1) % period else "attention" for at in range(count)]
    slides = config.get("sliding_window") and config.get("use_sliding_window", True)
    return ["window" if slides else "attention"] * count


def state_numbers(config: dict[str, Any]) -> tuple[int, int]:
    """In one layer's state: the inputs that its convolution keeps, and its matrices."""
    if taps := first(config, "conv_L_cache"):
        return (taps - 1) * first(config, "hidden_size"), 0
    if taps := first(config, "linear_conv_kernel_dim"):
        key_size, groups = (
            first(config, "linear_key_head_dim"),
            first(config, "linear_num_key_heads"),
        )
        values = first(config, "linear_num_value_heads") * first(config, "linear_value_head_dim")
    else:
        taps = first(config, "mamba_d_conv", "conv_kernel") or 4
        key_size = first(config, "mamba_d_state", "ssm_state_size", "state_size")
        groups = first(config, "mamba_n_groups", "n_groups")
        values = (
            first(config, "mamba_d_ssm")
            or first(config, "mamba_num_heads") * first(config, "mamba_head_dim")
            or first(config, "mamba_expand", "expand") * first(config, "hidden_size")
        )
    return (taps - 1) * (2 * groups * key_size + values), key_size * values

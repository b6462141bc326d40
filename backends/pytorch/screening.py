"""Which architectures the torch backend serves. All of this works on a model with no weights."""

import copy
from contextlib import suppress
from typing import Any

import torch
import transformers

from backends.errors import LoadError
from backends.pytorch import attention
from backends.pytorch.attention import Layer
from backends.pytorch.mixers import replace_mixers, state_shapes

_RECURRENT_LAYERS = {"linear_attention", "conv", "mamba", "hybrid"}
_SERVED_LAYERS = {"full_attention", "sliding_attention", "attention", "mlp", "moe"}


class UnservableError(LoadError):
    def __init__(self, reason: object) -> None:
        super().__init__(f"the torch backend cannot serve this model: {reason}. Serve a GGUF of it")


def causal_class(config: Any) -> Any:
    """A language model is loaded with whatever wraps it, such as a vision tower."""
    is_wrapped = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_wrapped and config.get_text_config() is not config:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def is_recurrent(config: Any) -> bool:
    return bool(_layer_types(config) & _RECURRENT_LAYERS)


def check_config(config: Any) -> None:
    if foreign := _layer_types(config) - _SERVED_LAYERS - _RECURRENT_LAYERS:
        raise UnservableError(f"it has {', '.join(sorted(foreign))} layers")
    if getattr(config.get_text_config(), "attention_chunk_size", None):
        raise UnservableError("it has chunked attention")


def check_division(config: Any, ranks: int) -> None:
    if ranks > 1 and is_recurrent(config):
        family = config.get_text_config().model_type
        raise LoadError(f"`tensor_parallel` cannot divide {family}'s recurrent layers")


def check_layers(config: Any) -> None:
    """On a model that has shapes and no numbers, which some cannot run on. Loading judges those."""
    refusal = None
    with suppress(Exception), torch.inference_mode():
        with torch.device("meta"):
            model = causal_class(config).from_config(
                copy.deepcopy(config),
                attn_implementation="eager",
                experts_implementation="batched_mm",
                trust_remote_code=False,
            )
        try:
            take_over(model)
        except LoadError as error:
            refusal = error
    if refusal:
        raise UnservableError(refusal)


def take_over(model: Any) -> list[Layer]:
    """Gives the model our attention and our recurrent layers, or raises LoadError."""
    replace_mixers(model)
    has_states, config = bool(state_shapes(model)), model.config
    if is_recurrent(config) and not has_states:
        raise LoadError(f"it has the linear attention of {config.model_type}")
    text = config.get_text_config()
    part = next((name for name in config.sub_configs if getattr(config, name) is text), "")
    model.set_attn_implementation({part: attention.NAME} if part else attention.NAME)
    survey, zeros = attention.Survey(), torch.zeros((1, 2), dtype=torch.long, device=model.device)
    if text._attn_implementation == attention.NAME or has_states:
        model(input_ids=zeros, position_ids=zeros, use_cache=False, step=survey)
    if not (survey.layers or has_states):
        raise LoadError(f"{text.model_type} has no attention layer that can be replaced")
    return survey.layers


def _layer_types(config: Any) -> set[str]:
    return set(getattr(config.get_text_config(), "layer_types", None) or ())

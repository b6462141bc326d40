"""What a checkpoint is for, by its config alone, and whether the torch backend can serve it."""

from typing import Any

import transformers

from backends.artifacts.checkpoint import Checkpoint
from backends.errors import LoadError
from backends.pytorch import screening
from backends.pytorch.quantized.schemes import settings_of
from backends.pytorch.weights import check_quantization
from backends.spec import ModelSpec


def choose_pooling(spec: ModelSpec, checkpoint: Checkpoint, config: Any) -> str | None:
    """None for a model that generates, and "rank" for an encoder with a classifier."""
    check_quantization(spec, settings_of(checkpoint.config))
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if checkpoint.is_reranker and is_encoder:
        return "rank"
    own = checkpoint.pooling
    if pooling := own if checkpoint.conventions.reranks else spec.pooling or own:
        return pooling
    names = config.architectures or []
    if config.is_encoder_decoder or any("Classification" in name for name in names):
        raise _unserved(config)
    if is_encoder and not getattr(config, "is_decoder", False):
        return "mean"
    if (
        type(config) not in screening.causal_class(config)._model_mapping
        and not spec.trust_remote_code
    ):
        raise _unserved(config)
    screening.check_config(config)
    return None


def encoder_class(config: Any, pooling: str) -> Any:
    if pooling == "rank":
        return transformers.AutoModelForSequenceClassification
    # T5's embedders have only its first half.
    is_half = config.model_type in ("t5", "mt5", "umt5")
    return transformers.AutoModelForTextEncoding if is_half else transformers.AutoModel


def _unserved(config: Any) -> LoadError:
    kind = " ".join(config.architectures or [config.model_type])
    return LoadError(f"it is a {kind}; only causal models, embedders and rerankers are served")

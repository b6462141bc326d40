"""Tells which GGUF models are embedders or rerankers, and makes their engines."""

import json
import re
from dataclasses import replace

from backends.artifacts.head import Head
from backends.base import InputFormat, ModelInfo
from backends.engine.embedding import EmbeddingEngine
from backends.engine.runtime import Encoder
from backends.errors import LoadError
from backends.llamacpp.encoders.packed import PackedEncoder
from backends.llamacpp.encoders.weights import Weights
from backends.llamacpp.keys import HEAD_KEY, POOLING_TYPES
from backends.llamacpp.library import kernels, lib
from backends.llamacpp.model import GGUFModel
from backends.llamacpp.runtime import LlamaEncoder
from backends.spec import ModelSpec

_PLACEHOLDERS = {"{query}": "messages[-2].content", "{document}": "messages[-1].content"}
# libllama gives their probability of "yes", and every other reranker's logit.
_GIVE_PROBABILITIES = ("qwen3", "qwen3vl")


def pooling_of(model: GGUFModel, spec: ModelSpec) -> str | None:
    """None for a model that generates. A reranker keeps its own, whatever the settings say."""
    # llama.cpp's own converter marks BERT rerankers only by their head.
    has_head = any(tensor.name in ("cls.weight", "cls.output.weight") for tensor in model.tensors)
    if has_head and lib.llama_model_n_cls_out(model.handle) == 1:
        return "rank"
    names = {str(number): name for name, number in POOLING_TYPES.items()}
    is_encoder = not _is_causal(model) or lib.llama_model_has_encoder(model.handle)
    own = names.get(model.hyperparameter("pooling_type") or "", "mean" if is_encoder else None)
    return own if _reranks(model, own) else spec.pooling or own


def with_task(info: ModelInfo, model: GGUFModel, pooling: str | None) -> ModelInfo:
    """Adds what sets an embedder or a reranker apart. It needs only the file's header."""
    if pooling is None:
        return info
    if not _reranks(model, pooling):
        pooled = lib.llama_model_n_embd_out(model.handle)
        return replace(info, task="embed", dimensions=_head(model).dimensions(pooled))
    if pooling == "rank" and _is_causal(model):
        info = replace(info, vocabulary=replace(info.vocabulary, input_format=_own_format(model)))
    return replace(info, task="rerank")


def embedding_engine(
    model: GGUFModel, spec: ModelSpec, info: ModelInfo, pooling: str
) -> EmbeddingEngine:
    encoder = _encoder(model, spec, info, pooling)
    reranks, conventions = _reranks(model, pooling), model.conventions
    is_squashed = pooling == "rank" and model.architecture in _GIVE_PROBABILITIES
    return EmbeddingEngine(
        info,
        encoder,
        model.tokenizer,
        normalize=conventions.normalize and not reranks,
        squash=conventions.squash and reranks and not is_squashed,
        head=_head(model),
    )


def packed_weights(model: GGUFModel, spec: ModelSpec) -> Weights | None:
    """None unless our own encoder runs the model on the CPU. It then needs only a dry `model`."""
    if not (kernels.usable and (pooling := pooling_of(model, spec))):
        return None
    # Only an embedder pays for importing the `gguf` package.
    from backends.llamacpp.encoders.bert import bert_weights

    return bert_weights(model, pooling)


def _encoder(model: GGUFModel, spec: ModelSpec, info: ModelInfo, pooling: str) -> Encoder:
    if info.device == "cpu" and (weights := packed_weights(model, spec)):
        return PackedEncoder(weights, spec, info.context, pooling)
    return LlamaEncoder(model, spec, info.context, pooling)


def _head(model: GGUFModel) -> Head:
    return Head.from_text(model.metadata(HEAD_KEY))


def _reranks(model: GGUFModel, pooling: str | None) -> bool:
    return pooling == "rank" or model.conventions.reranks


def _is_causal(model: GGUFModel) -> bool:
    return model.hyperparameter("attention.causal") != "false"


def _own_format(model: GGUFModel) -> InputFormat:
    """llama.cpp's converter gives a causal reranker a text with two places to fill."""
    if not (text := model.metadata("tokenizer.chat_template.rerank")):
        raise LoadError(f"{model.path} is a causal reranker with no template for its input")
    parts = re.split(r"(\{query\}|\{document\})", text)
    expressions = (_PLACEHOLDERS.get(part, json.dumps(part, ensure_ascii=False)) for part in parts)
    return InputFormat(template="{{ " + " ~ ".join(expressions) + " }}")

"""Serves MPNet embedders from their checkpoints, as libllama has no graph for them.

MPNet is BERT with a learned bias on attention for each distance between two tokens.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.head import read_head
from backends.artifacts.hf_tokenizer import HFTokenizer
from backends.artifacts.hub import describe, locate
from backends.base import ModelInfo
from backends.engine.embedding import EmbeddingEngine
from backends.engine.sampler import Floats
from backends.errors import LoadError
from backends.llamacpp.convert.official.job import ConverterError
from backends.llamacpp.encoders.packed import PackedEncoder
from backends.llamacpp.encoders.weights import BATCH_INPUTS, Sizes, Weights
from backends.llamacpp.library import kernels
from backends.planning import configs
from backends.planning.memory import Memory
from backends.planning.planner import plan
from backends.planning.shape import Buffer, Shape
from backends.planning.survey import Survey, surveyed, with_plan
from backends.spec import ModelSpec

# Positions are counted from after the index of the padding token.
_FIRST_POSITION = 2
# transformers fixes these, whatever the config says.
_BUCKETS, _FARTHEST = 32, 128
_PROCESS_BYTES = 120e6
_BITS = {"F16": 16, "Q8_0": 8}
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
# From a checkpoint's names to those of a GGUF file.
_NAMES = {
    r"^mpnet\.": "",
    r"^embeddings\.LayerNorm": "token_embd_norm",
    r"^encoder\.layer": "blk",
    r"attention\.attn\.o": "attn_output",
    r"attention\.attn\.": "attn_",
    r"attention\.LayerNorm": "attn_output_norm",
    r"intermediate\.dense": "ffn_up",
    r"output\.dense": "ffn_down",
    r"output\.LayerNorm": "layer_output_norm",
}


def is_served(folder: Path | None, spec: ModelSpec) -> bool:
    """`folder` may not hold the weights yet, and is None for a GGUF file."""
    if folder is None or (checkpoint := Checkpoint(folder)).config.get("model_type") != "mpnet":
        return False
    is_pickled = any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("*.safetensors"))
    return bool(
        kernels.usable
        and _format(spec) in _BITS
        and not (checkpoint.is_reranker or checkpoint.conventions.reranks or is_pickled)
        and checkpoint.config.get("hidden_act", "gelu") == "gelu"
        and all(isinstance(checkpoint.config.get(name), int) for name in _SIZES)
        and _sizes(checkpoint).fit_the_kernels
        and (folder / "tokenizer.json").exists()
    )


def fetch(spec: ModelSpec, home: Path, *, refresh: bool = False) -> Path | None:
    """The checkpoint's folder, or None if this is not a model that is served here."""
    if not is_served(describe(spec.parsed_source, home, refresh=refresh), spec):
        return None
    if not is_served(folder := locate(spec.parsed_source, home, refresh=refresh), spec):
        raise ConverterError("MPNet needs safetensors weights on llama", is_lasting=True)
    return folder


def survey(checkpoint: Checkpoint, memory: Memory, spec: ModelSpec) -> Survey:
    shape = _shape(checkpoint, spec)
    return surveyed(_describe(checkpoint, spec, shape), lambda _: shape, memory, spec)


def load(checkpoint: Checkpoint, memory: Memory, spec: ModelSpec) -> EmbeddingEngine:
    shape, conventions = _shape(checkpoint, spec), checkpoint.conventions
    info = with_plan(_describe(checkpoint, spec, shape), plan(lambda _: shape, memory, spec))
    pooling = spec.pooling or checkpoint.pooling or "mean"
    weights = mpnet_weights(checkpoint, _BITS[_format(spec)])
    encoder, head = PackedEncoder(weights, spec, info.context, pooling), read_head(checkpoint)
    info = replace(info, dimensions=head.dimensions(weights.sizes.width))
    tokenizer = HFTokenizer(checkpoint.tokenizer, len(weights.words), conventions)
    return EmbeddingEngine(info, encoder, tokenizer, normalize=conventions.normalize, head=head)


def _format(spec: ModelSpec) -> str:
    return (spec.parsed_source.quant or "F16").upper()


def _sizes(checkpoint: Checkpoint) -> Sizes:
    return Sizes(*(checkpoint.config[name] for name in _SIZES))


def _shape(checkpoint: Checkpoint, spec: ModelSpec) -> Shape:
    shape = configs.shape_of(checkpoint, spec, 2, 4, generates=False)
    trained, overhead = shape.trained_context - _FIRST_POSITION, Buffer(_PROCESS_BYTES)
    return replace(shape, trained_context=trained, overhead=overhead, max_running=BATCH_INPUTS)


def _describe(checkpoint: Checkpoint, spec: ModelSpec, shape: Shape) -> ModelInfo:
    info = configs.describe(checkpoint, spec.model_copy(update={"pooling": "mean"}), "llama")
    info = replace(info, parameters=shape.parameters, size_bytes=shape.weights)
    return replace(info, quantization=_format(spec), device="cpu")


def mpnet_weights(checkpoint: Checkpoint, bits: int) -> Weights:
    from backends.llamacpp.convert.tensors import read_tensor, stored_tensors

    sizes, config = _sizes(checkpoint), checkpoint.config
    found = {
        _renamed(key): (file, key, shape) for file, key, shape, _ in stored_tensors(checkpoint)
    }
    tables = {
        "embeddings.word_embeddings.weight": (config.get("vocab_size"), sizes.width),
        "embeddings.position_embeddings.weight": (
            config.get("max_position_embeddings"),
            sizes.width,
        ),
        "encoder.relative_attention_bias.weight": (_BUCKETS, sizes.heads),
    }
    for name, shape in (sizes.shapes() | tables).items():
        if name not in found or found[name][2] != shape:
            raise LoadError(f"the model in {checkpoint.folder} lacks a {name} of shape {shape}")

    def read(name: str) -> Floats:
        return np.asarray(read_tensor(*found[name][:2]), np.float32)

    words, positions, biases = map(read, tables)
    positions = positions[_FIRST_POSITION:]
    return Weights(
        sizes,
        epsilon=config.get("layer_norm_eps", 1e-12),
        words=words.astype(np.float16),
        word_type="F16",
        positions=positions,
        read=read,
        bits=bits,
        distance_biases=np.ascontiguousarray(biases[_buckets(len(positions))].T, np.float16),
    )


def _renamed(key: str) -> str:
    for pattern, name in _NAMES.items():
        key = re.sub(pattern, name, key)
    return key


def _buckets(reach: int) -> NDArray[np.int64]:
    """For each distance from -reach to reach. Near ones have their own, and far ones share."""
    distances, side, exact = np.arange(-reach, reach + 1), _BUCKETS // 2, _BUCKETS // 4
    # At a power of two the logarithm is a whole number, which must not be rounded down.
    far = np.log2(np.maximum(abs(distances), exact) / exact) / np.log2(_FARTHEST / exact) * exact
    near = np.minimum(abs(distances), exact)
    return np.asarray((distances > 0) * side + np.minimum(near + far, side - 1), np.int64)

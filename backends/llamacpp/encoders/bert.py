"""The weights of a GGUF file of BERT, which is also how RoBERTa and XLM-RoBERTa are stored."""

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from backends.engine.sampler import Floats
from backends.llamacpp.encoders.weights import Sizes, Weights
from backends.llamacpp.inventory import is_whole, tensor_starts
from backends.llamacpp.model import GGUFModel

# Float32 is left to libllama, which keeps its precision, and so are the smaller types.
_FORMATS = ("F16", "Q8_0")
_SIZES = ("block_count", "embedding_length", "feed_forward_length", "attention.head_count")


def bert_weights(model: GGUFModel, pooling: str) -> Weights | None:
    """None unless it has exactly the parts that `PackedEncoder` computes."""
    if not ((sizes := _sizes(model)) and is_whole(model.path)):
        return None
    tensors, starts = {each.name: each for each in model.tensors}, tensor_starts(model.path)
    # A file that is split has only some of its tensors in the first part.
    if not _shapes(sizes, pooling).items() <= {n: tensors[n].shape for n in starts}.items():
        return None
    types = {name: GGMLQuantizationType[tensor.dtype] for name, tensor in tensors.items()}
    if types["token_embd.weight"].name not in _FORMATS or len(starts) != len(tensors):
        return None

    def stored(name: str) -> NDArray[np.uint8]:
        data = np.memmap(model.path, np.uint8, "r", starts[name], tensors[name].size_bytes)
        return data.reshape(*tensors[name].shape[:-1], -1)

    def read(name: str) -> Floats:
        return np.array(dequantize(stored(name), types[name]), np.float32)

    first_type = (
        np.atleast_2d(read("token_types.weight"))[0] if "token_types.weight" in types else 0
    )
    return Weights(
        sizes,
        epsilon=float(model.hyperparameter("attention.layer_norm_epsilon") or 0) or 1e-12,
        words=stored("token_embd.weight"),
        word_type=types["token_embd.weight"].name,
        positions=read("position_embd.weight") + first_type,
        read=read,
        bits=8 if model.quantization == "Q8_0" else 16,
    )


def _sizes(model: GGUFModel) -> Sizes | None:
    values = [model.hyperparameter(name) or "" for name in _SIZES]
    is_plain = model.hyperparameter("attention.causal") == "false" and not any(
        model.hyperparameter(f"classifier.{name}") for name in ("activation", "pooling_type")
    )
    if (model.architecture, is_plain) != ("bert", True) or model.quantization not in _FORMATS:
        return None
    sizes = Sizes(*map(int, values)) if all(map(str.isdigit, values)) else None
    return sizes if sizes and sizes.fit_the_kernels else None


def _shapes(sizes: Sizes, pooling: str) -> dict[str, tuple[int, ...]]:
    shapes = sizes.shapes()
    if pooling == "rank":
        shapes |= {"cls.weight": (sizes.width,) * 2, "cls.bias": (sizes.width,)}
        shapes |= {"cls.output.weight": (sizes.width,), "cls.output.bias": (1,)}
    return shapes

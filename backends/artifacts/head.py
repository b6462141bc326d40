"""The small layers between a model's pooled state and its vector or score.

Both backends run them here, in float32. A causal reranker is a model that pools its last token,
under a head with one output.
"""

import base64
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.modules import Module
from backends.errors import LoadError

Array = NDArray[np.float32]


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "SiLU": lambda x: x * _sigmoid(x),
    "Sigmoid": _sigmoid,
}


class Layer(msgspec.Struct, dict=True):
    """One module of sentence-transformers, with its tensors as a safetensors file."""

    kind: str
    tensors: bytes
    activation: str = "Identity"
    has_residual: bool = False

    def __post_init__(self) -> None:
        self._named = load(self.tensors)

    def __call__(self, x: Any) -> Any:
        named = self._named
        if self.kind == "Normalize":
            return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)
        if self.kind == "LayerNorm":
            scaled = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
            return scaled * named["norm.weight"] + named["norm.bias"]
        linear = x @ named["linear.weight"].T + named.get("linear.bias", 0)
        y = _ACTIVATIONS[self.activation](linear)
        if self.has_residual:
            return y + (x @ named["residual.weight"].T if "residual.weight" in named else x)
        return y


class Head:
    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers

    def __call__(self, vectors: Array) -> Array:
        for layer in self.layers:
            vectors = layer(vectors)
        return np.asarray(vectors, np.float32)

    def dimensions(self, pooled: int) -> int:
        try:
            return int(self(np.ones((1, pooled), np.float32)).shape[1])
        except (ValueError, KeyError) as error:
            raise LoadError(f"its Dense modules do not fit a state of {pooled} numbers") from error

    def to_text(self) -> str:
        return base64.b64encode(msgspec.msgpack.encode(self.layers)).decode()

    @classmethod
    def from_text(cls, text: str | None) -> "Head":
        return cls(msgspec.msgpack.decode(base64.b64decode(text), type=list[Layer]) if text else [])


def read_head(checkpoint: Checkpoint) -> Head:
    try:
        if checkpoint.is_causal_reranker:
            return Head([Layer("Dense", save({"linear.weight": _scoring_row(checkpoint)}))])
        return Head(list(map(_layer, checkpoint.modules.after_pooling)))
    except SafetensorError as error:
        where = checkpoint.folder
        raise LoadError(f"the weights in {where} are truncated or damaged ({error})") from error


def _open(path: Path) -> Any:
    # This lets safetensors give numpy a bfloat16 tensor. It takes up to a second to import.
    import ml_dtypes  # noqa: F401

    return safe_open(path, "numpy")


def _layer(module: Module) -> Layer:
    if module.kind == "Normalize":
        return Layer(module.kind, save({}))
    if not (path := module.folder / "model.safetensors").exists():
        fix = "`hearthgate pull` the model, or save it again with sentence-transformers"
        raise LoadError(f"{path} is missing; {fix}")
    with _open(path) as file:
        named = {name: np.asarray(file.get_tensor(name), np.float32) for name in file.keys()}  # noqa: SIM118
    has_residual = bool(module.config.get("use_residual"))
    return Layer(module.kind, save(named), module.activation, has_residual)


def _scoring_row(checkpoint: Checkpoint) -> Array:
    """A classifier's own, or what gives the logit of "yes" less that of "no"."""
    files = checkpoint.weight_files
    if not (module := checkpoint.modules.find("LogitScore")):
        return _row(files, ["score.weight"], 0)
    # A model with tied weights has no output layer of its own.
    names = ["lm_head.weight", "embed_tokens.weight"]
    yes, no = module.config["true_token_id"], module.config.get("false_token_id")
    return _row(files, names, yes) - (0 if no is None else _row(files, names, no))


def _row(files: list[Path], names: list[str], index: int) -> Array:
    """Of the first of these matrices that the checkpoint has, without reading the rest of it."""
    for name in names:
        for path in files:
            with _open(path) as file:
                for key in (key for key in file.keys() if f".{key}".endswith(f".{name}")):  # noqa: SIM118
                    return np.asarray(file.get_slice(key)[index : index + 1], np.float32)
    raise LoadError(f"the weights in {files[0].parent} lack {names[0]}")

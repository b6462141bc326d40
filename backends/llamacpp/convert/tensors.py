"""Plans a checkpoint's tensors under their GGUF names, to be read one at a time."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from gguf import MODEL_ARCH, GGMLQuantizationType, get_tensor_name_map
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from backends.artifacts.checkpoint import Checkpoint
from backends.errors import LoadError
from backends.llamacpp.convert.architectures import (
    UnsupportedError,
    architecture_of,
    head_size,
    rope_divisors,
)

# Importing ml_dtypes is also what lets safetensors give numpy a bfloat16 tensor.
DTYPES = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
# Buffers that libllama computes for itself, BERT's pre-training heads, and a causal
# reranker's score, which is kept with the metadata.
_UNUSED = re.compile(r"rotary_emb\.inv_freq$|position_ids$|^pooler\.|^cls\.|^score\.")
_RERANKER_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
# libllama adds these to activations, which it can do only in float32.
_ADDED_TABLES = ("position_embd.weight", "token_types.weight")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], NDArray[Any]]

    @property
    def ggml_type(self) -> GGMLQuantizationType:
        return GGMLQuantizationType[self.dtype]

    @property
    def size_bytes(self) -> int:
        return int(np.prod(self.shape) * DTYPES[self.dtype].itemsize)

    def read(self) -> NDArray[Any]:
        return np.ascontiguousarray(self.load(), DTYPES[self.dtype])


def plan_tensors(checkpoint: Checkpoint, dtype: str | None) -> list[Tensor]:
    """Matrices get `dtype`, or keep their own where it is None."""
    config = checkpoint.config
    architecture = architecture_of(config)
    names = get_tensor_name_map(architecture, config["num_hidden_layers"])
    plan = []
    for file, key, shape, stored in stored_tensors(checkpoint):
        plain = _modern_name(key)
        module, _, kind = plain.rpartition(".")
        if checkpoint.is_reranker and module in _RERANKER_HEAD:
            plan.append(
                Tensor(
                    f"{_RERANKER_HEAD[module]}.{kind}",
                    shape,
                    "F32",
                    partial(read_tensor, file, key),
                )
            )
            continue
        if _UNUSED.search(plain) or (
            plain == "lm_head.weight" and config.get("tie_word_embeddings")
        ):
            continue
        suffixes = (".weight", ".bias")
        name = names.get_name(plain, suffixes) or names.get_name(f"model.{plain}", suffixes)
        if name is None or stored not in DTYPES:
            raise UnsupportedError(f"a model with the {stored} tensor {key}")
        load = partial(read_tensor, file, key)
        if architecture == MODEL_ARCH.LLAMA and re.search(r"\.attn_[qk]\.", name):
            load = partial(_read_interleaved, file, key, head_size(config))
        exact = len(shape) == 1 or name in _ADDED_TABLES
        plan.append(Tensor(name, shape, "F32" if exact else dtype or stored, load))
    if (divisors := rope_divisors(config)) is not None:
        plan.append(Tensor("rope_freqs.weight", divisors.shape, "F32", lambda: divisors))
    return _with_second_segment(plan) if checkpoint.second_segment else plan


def _with_second_segment(plan: list[Tensor]) -> list[Tensor]:
    """libllama gives every token BERT's first type, and a reranker's document has the second.

    So the vocabulary is repeated, with the difference between the types added to the copy.
    """
    named = {tensor.name: tensor for tensor in plan}
    words, types = named["token_embd.weight"], named["token_types.weight"]

    def doubled() -> NDArray[Any]:
        table, (first, second, *_) = words.load().astype(np.float32), types.read()
        return np.concatenate([table, table + (second - first)])

    longer = replace(words, shape=(2 * words.shape[0], words.shape[1]), load=doubled)
    return [longer if tensor is words else tensor for tensor in plan]


def stored_tensors(checkpoint: Checkpoint) -> Iterator[tuple[Path, str, tuple[int, ...], str]]:
    for path in checkpoint.weight_files:
        try:
            with safe_open(path, "numpy") as file:
                for key in file.keys():  # noqa: SIM118 (not a mapping)
                    view = file.get_slice(key)
                    yield path, key, tuple(view.get_shape()), view.get_dtype()
        except SafetensorError as error:
            raise LoadError(f"{path} is truncated or damaged ({error}); fetch it again") from error


def _modern_name(key: str) -> str:
    """The first BERT checkpoints have a prefix, and TensorFlow's names for a layer norm."""
    return key.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")


def read_tensor(path: Path, key: str) -> NDArray[Any]:
    # Opened anew each time, so that the pages of finished tensors leave the process.
    with safe_open(path, "numpy") as file:
        return np.asarray(file.get_tensor(key))


def _read_interleaved(path: Path, key: str, head: int) -> NDArray[Any]:
    return interleaved(read_tensor(path, key), head)


def interleaved(rows: NDArray[Any], head: int) -> NDArray[Any]:
    """transformers rotates row i of a head with row i + half; libllama's Llama, with i + 1."""
    order = np.arange(len(rows)).reshape(-1, 2, head // 2).transpose(0, 2, 1).ravel()
    return rows[order]

"""A GGUF file's weights and metadata."""

import ctypes
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from backends.artifacts.checkpoint import Conventions
from backends.artifacts.hf_tokenizer import HFTokenizer
from backends.artifacts.sources import split_parts
from backends.base import TensorInfo
from backends.engine.runtime import Tokenizer
from backends.errors import LoadError
from backends.llamacpp.devices import Division
from backends.llamacpp.inventory import list_tensors
from backends.llamacpp.keys import CONVENTIONS_KEY, SAMPLING_KEYS, TOKENIZER_KEY
from backends.llamacpp.lazy_cache import release_pages
from backends.llamacpp.library import lib, logged, take_error
from backends.llamacpp.tokenizer import GGUFTokenizer

_NO_DEVICES = (ctypes.c_void_p * 1)()
# Their graphs look tokens up in the output matrix, and ggml aborts if that has been packed.
_NEVER_PACKED = ("clef", "codeshell")


def _load(path: Path, params: Any) -> Any:
    with logged() as lines:
        handle = lib.llama_model_load_from_file(os.fsencode(path), params)
    if not handle:
        raise LoadError(f"cannot load {path}: {take_error()}")
    # Weights that were repacked for the CPU or sent to a GPU have a buffer of their own.
    is_copied = any("model buffer size" in each and "_Mapped" not in each for each in lines)
    if is_copied and not params.no_alloc:
        release_pages([path.with_name(name) for name in split_parts(path.name)])
    return handle


class GGUFModel:
    def __init__(
        self,
        path: Path,
        *,
        gpu_layers: int = -1,
        vocab_only: bool = False,
        dry: bool = False,
        division: Division | None = None,
        with_head: bool = False,
    ) -> None:
        """A `dry` model reads only the header. It cannot run, and its contexts take no memory."""
        check_magic(path)
        params = lib.llama_model_default_params()
        params.n_gpu_layers = gpu_layers
        params.vocab_only, params.load_mtp = vocab_only, with_head
        if dry:
            params.no_alloc, params.load_mode = True, lib.LLAMA_LOAD_MODE_NONE
            # With no device named, it takes nothing of a GPU either.
            params.devices = ctypes.addressof(_NO_DEVICES)
        if division:
            self._arrays = division.apply(params)
        self.path = path
        self.handle = _load(path, params)
        self.architecture = self.metadata("general.architecture") or "unknown"
        # Reading the header first would slow the start of every other model.
        if self.architecture in _NEVER_PACKED:
            self.close()
            params.use_extra_bufts = False
            self.handle = _load(path, params)
        self.vocab = lib.llama_model_get_vocab(self.handle)
        self.vocab_size: int = lib.llama_vocab_n_tokens(self.vocab)

    def close(self) -> None:
        lib.llama_model_free(self.handle)

    def metadata(self, key: str) -> str | None:
        size = lib.llama_model_meta_val_str(self.handle, key.encode(), None, 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        lib.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    def hyperparameter(self, name: str) -> str | None:
        return self.metadata(f"{self.architecture}.{name}")

    @property
    def has_state(self) -> bool:
        """Recurrent layers keep one state per sequence, which cannot be rewound."""
        return bool(
            lib.llama_model_is_recurrent(self.handle) or lib.llama_model_is_hybrid(self.handle)
        )

    @property
    def quantization(self) -> str:
        names = {
            value: name.split("_", 3)[3]
            for name, value in vars(lib).items()
            if name.startswith(("LLAMA_FTYPE_MOSTLY_", "LLAMA_FTYPE_ALL_"))
        }
        return names.get(lib.llama_model_ftype(self.handle) & ~lib.LLAMA_FTYPE_GUESSED, "unknown")

    @cached_property
    def tensors(self) -> list[TensorInfo]:
        return list_tensors(self.path)

    @cached_property
    def conventions(self) -> Conventions:
        if stored := self.metadata(CONVENTIONS_KEY):
            return msgspec.json.decode(stored, type=Conventions)
        values = {name: self.metadata(key) for name, key in SAMPLING_KEYS.items()}
        return Conventions(
            sampling_defaults={name: json.loads(text) for name, text in values.items() if text}
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """libllama only approximates some tokenizers, so our conversions carry the original."""
        definition = self.metadata(TOKENIZER_KEY)
        if definition and self.metadata(CONVENTIONS_KEY):
            return HFTokenizer(msgspec.json.decode(definition), self.vocab_size, self.conventions)
        return GGUFTokenizer(self.vocab)


def check_magic(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(16)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    if start.startswith(b"version https"):
        raise LoadError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if not start.startswith(b"GGUF"):
        raise LoadError(f"{path} is not a GGUF file")

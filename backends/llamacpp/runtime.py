"""The Runtime and the Encoder over libllama."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from backends.base import Adapter
from backends.engine.draws import draw_on_host
from backends.engine.runtime import Chunk
from backends.engine.sampler import Floats
from backends.errors import BackendError, LoadError
from backends.llamacpp.context import Context
from backends.llamacpp.keys import POOLING_TYPES
from backends.llamacpp.library import kernels, lib
from backends.llamacpp.model import GGUFModel
from backends.spec import ModelSpec

# Forks and evictions need a few slots beyond those of the running sequences.
SPARE_SLOTS = 4
# More slots would park more prompts, but libllama's cost per step grows with their square.
PARKING_SLOTS = 32
# Their `seq_cp` waits for the next pass, and copies zeros if the source is freed before then.
_COPIES_LATE = ("deepseek4", "deepseek41")
_CACHE_TYPES = {
    # Never float32: flash attention would convert the whole cache to float16 in every step.
    "auto": {},
    "float16": {},
    "mixed": {"type_v": lib.GGML_TYPE_Q8_0},
    "int8": {"type_k": lib.GGML_TYPE_Q8_0, "type_v": lib.GGML_TYPE_Q8_0},
}


@lru_cache(maxsize=64)
def _view(address: int, rows: int, columns: int) -> Floats:
    """libllama reuses its buffer, and wrapping it anew is a measurable part of a small step."""
    buffer = (ctypes.c_float * (rows * columns)).from_address(address)
    return np.frombuffer(memoryview(buffer), np.float32).reshape(rows, columns)


class LlamaRuntime:
    draw = staticmethod(partial(draw_on_host, quick=kernels.quick_draw))
    mixes_adapters = False

    def __init__(self, model: GGUFModel, spec: ModelSpec, context: int) -> None:
        self._model = model
        self.rewinds = not model.has_state
        self._vocab_size = model.vocab_size
        self._has_state = model.has_state
        self._window: int = lib.llama_model_n_swa(model.handle)
        # A recurrent state is allocated in full for every slot, used or not.
        self.max_running = spec.max_running or (4 if self._has_state else 64)
        most_slots: int = lib.llama_max_parallel_sequences()
        if self.max_running + SPARE_SLOTS > most_slots:
            raise LoadError(f"`max_running` can be at most {most_slots - SPARE_SLOTS} on llama.cpp")
        spare = SPARE_SLOTS if self._has_state else PARKING_SLOTS
        self.slots = min(self.max_running + spare, most_slots)
        self.capacity = cache_tokens = spec.cache_tokens or 2 * context
        if cache_tokens < context:
            raise LoadError(
                f"`cache_tokens` ({cache_tokens}) must be at least `context` ({context})"
            )
        self.batch_tokens = min(spec.batch_tokens or 512, cache_tokens)
        # libllama wants room for one row per slot, whatever the batch holds.
        self.batch_rows = min(max(self.max_running, 64), self.batch_tokens)
        self._context = Context(
            model,
            spec,
            n_ctx=max(cache_tokens, self.slots),
            n_batch=max(self.batch_tokens, self.slots),
            n_ubatch=max(self.batch_tokens, self.slots),
            n_seq_max=self.slots,
            n_outputs_max=max(self.batch_rows, self.slots),
            **_CACHE_TYPES[spec.kv_cache],
        )
        self._memory = self._context.memory
        self.use_threads = self._context.use_threads
        # Without RoPE, libllama would renumber the tokens and leave their keys as they were.
        rotates = lib.llama_model_rope_type(model.handle) != lib.LLAMA_ROPE_TYPE_NONE
        is_plain = rotates and self.rewinds and not self._window
        self.can_shift = bool(is_plain and lib.llama_memory_can_shift(self._memory))
        # A handle and a scale for each key.
        self._adapters: dict[str, tuple[Any, float]] = {}
        self._applied = ""

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        self._apply(chunks[0].adapter)
        self._context.process(chunks)
        rows = sum(chunk.rows for chunk in chunks)
        if rows == 0:
            return np.empty((0, self._vocab_size), np.float32)
        logits = lib.llama_get_logits(self._context.handle)
        return _view(ctypes.addressof(logits.contents), rows, self._vocab_size)

    def fork(self, source: int, target: int, length: int) -> None:
        if self._model.architecture in _COPIES_LATE:
            self._context.copy_sequence(source, target)
        else:
            # A state is forked only at its tip, and some such caches abort if given any range.
            end = -1 if self._has_state else length
            lib.llama_memory_seq_cp(self._memory, source, target, 0, end)

    def truncate(self, slot: int, length: int) -> None:
        if not lib.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise BackendError(f"this model cannot go back to token {length}")

    def can_resume(self, slot: int, length: int) -> bool:
        if self._has_state:
            # libllama would fork the state at the tip, whatever length it is given.
            return bool(length == lib.llama_memory_seq_pos_max(self._memory, slot) + 1)
        oldest_needed = max(0, length - self._window) if self._window else 0
        return bool(0 <= lib.llama_memory_seq_pos_min(self._memory, slot) <= oldest_needed)

    def shift(self, slot: int, start: int, count: int) -> None:
        lib.llama_memory_seq_rm(self._memory, slot, start, start + count)
        lib.llama_memory_seq_add(self._memory, slot, start + count, -1, -count)

    def load_adapter(self, adapter: Adapter) -> None:
        # Only a model with adapters pays for importing the converter.
        from backends.llamacpp.adapters import load_adapter

        self._adapters[adapter.key] = load_adapter(self._model, adapter), adapter.scale

    def drop_adapter(self, key: str) -> None:
        self._apply("")
        lib.llama_adapter_lora_free(self._adapters.pop(key)[0])

    def bytes_per_token(self) -> int:
        """By what a token adds to a saved sequence. Every slot must be empty."""
        sizes = []
        for position in range(2):
            self.forward([Chunk(0, position, [0], 1)])
            sizes.append(lib.llama_state_seq_get_size(self._context.handle, 0))
        self.truncate(0, 0)
        return int(sizes[1] - sizes[0])

    def _apply(self, key: str) -> None:
        if key != self._applied:
            chosen = [self._adapters[key]] if key else []
            handles = (lib.llama_adapter_lora_p_ctypes * len(chosen))(*(h for h, _ in chosen))
            scales = (ctypes.c_float * len(chosen))(*(scale for _, scale in chosen))
            lib.llama_set_adapters_lora(self._context.handle, handles, len(chosen), scales)
            self._applied = key


class LlamaEncoder:
    def __init__(self, model: GGUFModel, spec: ModelSpec, context: int, pooling: str) -> None:
        self.dimensions: int = 1 if pooling == "rank" else lib.llama_model_n_embd_out(model.handle)
        self.batch_tokens = spec.batch_tokens or 256
        self.batch_inputs = 4 if model.has_state else 64
        # Pooling needs all of an input in one pass.
        room = max(context, self.batch_tokens, self.batch_inputs)
        self._context = Context(
            model,
            spec,
            embeddings=True,
            pooling_type=POOLING_TYPES[pooling],
            n_ctx=room,
            n_batch=room,
            n_ubatch=room,
            n_seq_max=self.batch_inputs,
        )
        self.use_threads = self._context.use_threads

    def encode(self, inputs: Sequence[Sequence[int]]) -> Floats:
        if self._context.memory:
            lib.llama_memory_clear(self._context.memory, False)
        self._context.process([Chunk(i, 0, tokens, len(tokens)) for i, tokens in enumerate(inputs)])
        pointers = (
            lib.llama_get_embeddings_seq(self._context.handle, i) for i in range(len(inputs))
        )
        return np.stack([np.ctypeslib.as_array(each, (self.dimensions,)) for each in pointers])

"""The Runtime and the Encoder over libllama."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from backends.engine.draws import draw_on_host
from backends.engine.runtime import Chunk
from backends.engine.sampler import Floats
from backends.errors import BackendError, LoadError
from backends.llamacpp.context import Context
from backends.llamacpp.keys import POOLING_TYPES
from backends.llamacpp.library import lib
from backends.llamacpp.model import GGUFModel
from backends.spec import ModelSpec

# Forks and evictions need a few slots beyond those of the running sequences.
SPARE_SLOTS = 4
# More slots would park more prompts, but libllama's cost per step grows with their square.
PARKING_SLOTS = 32


@lru_cache(maxsize=64)
def _view(address: int, rows: int, columns: int) -> Floats:
    """libllama reuses its buffer, and wrapping it anew is a measurable part of a small step."""
    buffer = (ctypes.c_float * (rows * columns)).from_address(address)
    return np.frombuffer(memoryview(buffer), np.float32).reshape(rows, columns)


class LlamaRuntime:
    draw = staticmethod(draw_on_host)

    def __init__(self, model: GGUFModel, spec: ModelSpec, context: int) -> None:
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
        )
        self._memory = self._context.memory

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        self._context.process(chunks)
        rows = sum(chunk.rows for chunk in chunks)
        if rows == 0:
            return np.empty((0, self._vocab_size), np.float32)
        logits = lib.llama_get_logits(self._context.handle)
        return _view(ctypes.addressof(logits.contents), rows, self._vocab_size)

    def fork(self, source: int, target: int, length: int) -> None:
        lib.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def truncate(self, slot: int, length: int) -> None:
        if not lib.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise BackendError(f"this model cannot go back to token {length}")

    def can_resume(self, slot: int, length: int) -> bool:
        if self._has_state:
            # libllama would fork the state at the tip, whatever length it is given.
            return bool(length == lib.llama_memory_seq_pos_max(self._memory, slot) + 1)
        oldest_needed = max(0, length - self._window) if self._window else 0
        return bool(0 <= lib.llama_memory_seq_pos_min(self._memory, slot) <= oldest_needed)


class LlamaEncoder:
    def __init__(self, model: GGUFModel, spec: ModelSpec, context: int, pooling: str) -> None:
        self.dimensions: int = lib.llama_model_n_embd_out(model.handle)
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

    def encode(self, inputs: Sequence[Sequence[int]]) -> Floats:
        if self._context.memory:
            lib.llama_memory_clear(self._context.memory, False)
        self._context.process([Chunk(i, 0, tokens, len(tokens)) for i, tokens in enumerate(inputs)])
        pointers = (
            lib.llama_get_embeddings_seq(self._context.handle, i) for i in range(len(inputs))
        )
        return np.stack([np.ctypeslib.as_array(each, (self.dimensions,)) for each in pointers])

"""The Runtime and the Encoder over libllama."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache, partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from backends.base import Adapter
from backends.engine.draws import draw_on_host
from backends.engine.runtime import CacheFullError, Chunk
from backends.engine.sampler import Floats
from backends.engine.tiers.identity import stamp
from backends.llamacpp.context import Context
from backends.llamacpp.library import kernels, lib
from backends.llamacpp.memory import Memory
from backends.llamacpp.model import GGUFModel
from backends.llamacpp.sizing import ENCODER_BATCH_TOKENS, encoder_settings, sizing
from backends.spec import ModelSpec

if TYPE_CHECKING:
    from backends.llamacpp.tower import LlamaTower


@lru_cache(maxsize=64)
def _view(address: int, rows: int, columns: int) -> Floats:
    """libllama reuses its buffer, and wrapping it anew is a measurable part of a small step."""
    buffer = (ctypes.c_float * (rows * columns)).from_address(address)
    return np.frombuffer(memoryview(buffer), np.float32).reshape(rows, columns)


class LlamaRuntime:
    draw = staticmethod(partial(draw_on_host, quick=kernels.quick_draw))
    mixes_adapters = False

    def __init__(
        self, model: GGUFModel, spec: ModelSpec, context: int, tower: "LlamaTower | None" = None
    ) -> None:
        self._model, self.tower = model, tower
        self.rewinds = not model.has_state
        self._vocab_size = model.vocab_size
        size = sizing(model, spec, context)
        self.max_running, self.slots, self.capacity = size.max_running, size.slots, size.capacity
        self.batch_tokens, self.batch_rows = size.batch_tokens, size.batch_rows
        self._context = Context(model, spec, **size.settings)
        self.use_threads = self._context.use_threads
        self.attends_to_all_cells = self._context.attends_to_all_cells
        mrope = tower is not None and tower.uses_mrope
        self._memory = memory = Memory(model, self._context, scratch=size.slots, mrope=mrope)
        self.fork, self.truncate, self.can_resume = memory.fork, memory.truncate, memory.can_resume
        self.shift, self.checkpoint, self.resume = memory.shift, memory.checkpoint, memory.resume
        self.save_tokens, self.restore_tokens = memory.save_tokens, memory.restore_tokens
        self.needs_checkpoints = bool(model.has_state or memory.window)
        self.checkpoint_bytes = size.checkpoint_bytes
        self.cache_format = _cache_format(model, spec, self._context) if memory.saves_runs else ""
        if tower and self.cache_format:
            self.cache_format += f" projector={stamp(tower.path)}"
        # Each trim copies a window, so there is at most one for each window's worth of tokens.
        self._trim_every = memory.window and max(memory.window, self.batch_tokens)
        # Without RoPE, libllama would renumber the tokens and leave their keys as they were.
        rotates = lib.llama_model_rope_type(model.handle) != lib.LLAMA_ROPE_TYPE_NONE
        is_plain = rotates and not self.needs_checkpoints
        self.can_shift = bool(is_plain and lib.llama_memory_can_shift(self._context.memory))
        # A handle and a scale for each key.
        self._adapters: dict[str, tuple[Any, float]] = {}
        self._applied = ""

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        self._apply(chunks[0].adapter)
        if self._trim_every:
            self._trim_windows(chunks)
        if self.tower and any(map(_is_apart, chunks)):
            return self._forward_apart(chunks)
        return self._process(chunks)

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
            sizes.append(self._memory.saved_bytes(0))
        self.truncate(0, 0)
        return sizes[1] - sizes[0]

    def _forward_apart(self, chunks: Sequence[Chunk]) -> Floats:
        """A whole pass is causal or not, so non-causal tiles have one of their own."""
        tiles = [chunk for chunk in chunks if _is_apart(chunk)]
        others = [chunk for chunk in chunks if not _is_apart(chunk)]
        lib.llama_set_causal_attn(
            self._context.handle, not tiles[0].tiles[0].tile.grid.attends_both_ways
        )
        try:
            logits = [self._process(tiles).copy()]
        finally:
            lib.llama_set_causal_attn(self._context.handle, True)
        try:
            logits += [self._process(others)] if others else []
        except CacheFullError:
            for chunk in tiles:
                self.truncate(chunk.slot, chunk.start)
            raise
        order = {chunk.slot: at for at, chunk in enumerate(chunks)}
        places = [order[chunk.slot] for chunk in tiles + others for _ in range(chunk.rows)]
        return np.concatenate(logits)[np.argsort(places, kind="stable")]

    def _process(self, chunks: Sequence[Chunk]) -> Floats:
        self._context.process(chunks)
        for chunk in chunks:
            if chunk.tiles:
                self._memory.note(chunk)
        rows = sum(chunk.rows for chunk in chunks)
        if rows == 0:
            return np.empty((0, self._vocab_size), np.float32)
        logits = lib.llama_get_logits(self._context.handle)
        return _view(ctypes.addressof(logits.contents), rows, self._vocab_size)

    def _trim_windows(self, chunks: Sequence[Chunk]) -> None:
        period = self._trim_every
        for chunk in chunks:
            if 0 < chunk.start // period < (chunk.start + len(chunk.tokens)) // period:
                self._memory.trim_window(chunk.slot)

    def _apply(self, key: str) -> None:
        if key != self._applied:
            chosen = [self._adapters[key]] if key else []
            handles = (lib.llama_adapter_lora_p_ctypes * len(chosen))(*(h for h, _ in chosen))
            scales = (ctypes.c_float * len(chosen))(*(scale for _, scale in chosen))
            lib.llama_set_adapters_lora(self._context.handle, handles, len(chosen), scales)
            self._applied = key


def _is_apart(chunk: Chunk) -> bool:
    return bool(chunk.tiles) and not chunk.tiles[0].tile.is_causal


def _cache_format(model: GGUFModel, spec: ModelSpec, context: Context) -> str:
    # A LongRoPE model rotates its keys otherwise in a cache beyond its original context.
    original = model.hyperparameter("rope.scaling.original_context_length")
    has_long_rope = any("rope_factors_long" in tensor.name for tensor in model.tensors)
    is_long = has_long_rope and lib.llama_n_ctx(context.handle) > int(original or 0)
    settings = f"kv_cache={spec.kv_cache} flash={spec.flash_attention} long_rope={is_long}"
    return f"llama-cpp-python {version('llama-cpp-python')} {settings}"


class LlamaEncoder:
    def __init__(self, model: GGUFModel, spec: ModelSpec, context: int, pooling: str) -> None:
        self.dimensions: int = 1 if pooling == "rank" else lib.llama_model_n_embd_out(model.handle)
        settings = encoder_settings(model, spec, context, pooling)
        self.batch_tokens = spec.batch_tokens or ENCODER_BATCH_TOKENS
        self.batch_inputs: int = settings["n_seq_max"]
        self._context = Context(model, spec, **settings)
        self.use_threads = self._context.use_threads

    def encode(self, inputs: Sequence[Sequence[int]]) -> Floats:
        if self._context.memory:
            lib.llama_memory_clear(self._context.memory, False)
        self._context.process([Chunk(i, 0, tokens, len(tokens)) for i, tokens in enumerate(inputs)])
        pointers = (
            lib.llama_get_embeddings_seq(self._context.handle, i) for i in range(len(inputs))
        )
        return np.stack([np.ctypeslib.as_array(each, (self.dimensions,)) for each in pointers])

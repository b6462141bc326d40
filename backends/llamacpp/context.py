"""A libllama context, and the one place that runs a batch through it."""

import ctypes
from collections.abc import Sequence
from typing import Any

from backends.engine.runtime import CacheFullError, Chunk, PlacedTile
from backends.errors import BackendError, LoadError
from backends.llamacpp.library import lib, logged, take_error
from backends.llamacpp.model import GGUFModel
from backends.spec import ModelSpec
from backends.system.hardware import usable_cores

_NO_ROOM = 1
_FLOATS = ctypes.POINTER(ctypes.c_float)
FLASH_ATTENTION = {
    None: lib.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: lib.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: lib.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}


class Context:
    def __init__(self, model: GGUFModel, spec: ModelSpec, **settings: Any) -> None:
        """`settings` are fields of `llama_context_params`."""
        params = lib.llama_context_default_params()
        params.n_threads = params.n_threads_batch = spec.threads or usable_cores()
        params.flash_attn_type = FLASH_ATTENTION[spec.flash_attention]
        # Otherwise the cache is divided among the slots, and a partial fork aborts the process.
        params.kv_unified = True
        for name, value in settings.items():
            setattr(params, name, value)
        with logged() as lines:
            handle = lib.llama_init_from_model(model.handle, params)
        # Only its log says whether attention can pass over one sequence's cells alone.
        self.attends_to_all_cells = not any("over K/V rows enabled" in line for line in lines)
        if not handle:
            cause, advice = take_error(), "if memory is short, lower `context` and `cache_tokens`"
            if spec.kv_cache in ("int8", "mixed") and "cache" in cause and "allocate" not in cause:
                advice = 'set `kv_cache = "auto"`'
            what = f"{model.path.name} for {params.n_ctx} tokens"
            raise LoadError(f"cannot set up {what} ({cause}); {advice}")
        self.handle = handle
        self.memory = lib.llama_get_memory(handle)
        self._batch = lib.llama_batch_ext_init(handle)

    def close(self) -> None:
        lib.llama_batch_ext_free(self._batch)
        lib.llama_free(self.handle)

    def use_threads(self, count: int) -> None:
        lib.llama_set_n_threads(self.handle, count, count)

    def process(self, chunks: Sequence[Chunk]) -> None:
        lib.llama_batch_ext_clear(self._batch)
        for chunk in chunks:
            self._add(chunk)
        status = lib.llama_process(self.handle, lib.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        if status == _NO_ROOM:
            raise CacheFullError
        if status != 0:
            raise BackendError(f"libllama failed with status {status}: {take_error()}")

    def _add(self, chunk: Chunk) -> None:
        index, lag = chunk.start, chunk.lag
        for placed in chunk.tiles:
            self._add_text(chunk, index, placed.start, lag)
            index = self._add_tile(chunk, placed, lag)
            lag += placed.tile.tokens - placed.tile.positions
        self._add_text(chunk, index, chunk.start + len(chunk.tokens), lag)

    def _add_text(self, chunk: Chunk, start: int, end: int, lag: int) -> None:
        first_output = chunk.start + len(chunk.tokens) - chunk.rows
        for index in range(start, end):
            token = chunk.tokens[index - chunk.start]
            entry = lib.llama_batch_ext_add_token(self._batch, chunk.slot, token)
            if entry < 0:
                raise BackendError(f"libllama refused token {token} with status {entry}")
            lib.llama_batch_ext_set_pos(
                self._batch, entry, ctypes.byref(lib.llama_pos(index - lag))
            )
            if index >= first_output:
                lib.llama_batch_ext_set_output_logits(self._batch, entry, True)

    def _add_tile(self, chunk: Chunk, placed: PlacedTile, lag: int) -> int:
        """Adds the part of it that is in the chunk, and says where that ends."""
        chunk_end = chunk.start + len(chunk.tokens)
        end = min(chunk_end, placed.start + placed.tile.tokens)
        for index in range(max(chunk.start, placed.start), end):
            row = placed.embeddings[index - placed.start]
            embedding = lib.llama_embd(row.ctypes.data_as(_FLOATS), 1, len(row))
            entry = lib.llama_batch_ext_add_embd(self._batch, chunk.slot, embedding)
            if entry < 0:
                raise BackendError(f"libllama refused an image's embeddings with status {entry}")
            position = placed.tile.grid.position(placed.start - lag, index - placed.start)
            lib.llama_batch_ext_set_pos(self._batch, entry, (lib.llama_pos * 4)(*position))
            if index >= chunk_end - chunk.rows:
                lib.llama_batch_ext_set_output_logits(self._batch, entry, True)
        return end

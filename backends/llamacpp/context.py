"""A libllama context, and the one place that runs a batch through it."""

import ctypes
from collections.abc import Sequence
from typing import Any

from backends.engine.runtime import CacheFullError, Chunk
from backends.errors import BackendError, LoadError
from backends.llamacpp.library import lib, logged, take_error
from backends.llamacpp.model import GGUFModel
from backends.spec import ModelSpec
from backends.system.hardware import usable_cores

_NO_ROOM = 1
_FLASH_ATTENTION = {
    None: lib.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: lib.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: lib.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}


class Context:
    def __init__(self, model: GGUFModel, spec: ModelSpec, **settings: Any) -> None:
        """`settings` are fields of `llama_context_params`."""
        params = lib.llama_context_default_params()
        params.n_threads = params.n_threads_batch = spec.threads or usable_cores()
        params.flash_attn_type = _FLASH_ATTENTION[spec.flash_attention]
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
        first_output = len(chunk.tokens) - chunk.rows
        for offset, token in enumerate(chunk.tokens):
            index = lib.llama_batch_ext_add_token(self._batch, chunk.slot, token)
            if index < 0:
                raise BackendError(f"libllama refused token {token} with status {index}")
            position = lib.llama_pos(chunk.start + offset)
            lib.llama_batch_ext_set_pos(self._batch, index, ctypes.byref(position))
            if offset >= first_output:
                lib.llama_batch_ext_set_output_logits(self._batch, index, True)

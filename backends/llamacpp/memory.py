"""The sequences in a context's cache: sharing, cutting, saving and restoring them.

libllama has several kinds of cache behind one set of calls. What it calls a *partial* state is
the part that forgets: recurrent states, and the keys and values of sliding-window layers.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from backends.engine.runtime import CacheFullError, Chunk, Saved
from backends.errors import BackendError
from backends.llamacpp.context import Context
from backends.llamacpp.library import lib, take_error
from backends.llamacpp.model import GGUFModel
from backends.llamacpp.positions import Positions, cells_of

# Their `seq_cp` waits for the next pass, and copies zeros if the source is freed before then.
_COPIES_LATE = ("deepseek4", "deepseek41")
# They compress or pool neighbouring tokens, so a run of tokens cannot be saved by itself. Even
# a whole sequence of `qwen4exp` gives other logits once libllama has saved and restored it.
_POOLED = (*_COPIES_LATE, "glm5-next", "kimi-k31", "qwen4exp")
_WHOLE, _PARTIAL = 0, lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
# A magic number and a sequence id.
_HEADER_BYTES = 8


class Memory:
    def __init__(
        self, model: GGUFModel, context: Context, scratch: int, *, mrope: bool = False
    ) -> None:
        """`scratch` is a sequence id that nothing else uses. `mrope` if it will hold such tiles."""
        self._context = context.handle
        self._cache = context.memory
        self._scratch = scratch
        self._has_state = model.has_state
        self._mrope, self._positions = mrope, Positions()
        self._copies_late = model.architecture in _COPIES_LATE
        self.window: int = lib.llama_model_n_swa(model.handle)
        self.saves_runs = model.architecture not in _POOLED
        self._blank = self.checkpoint(scratch)

    def note(self, chunk: Chunk) -> None:
        """Once it has been computed."""
        if self._mrope:
            self._positions.note(chunk)

    def fork(self, source: int, target: int, length: int) -> None:
        self._positions.copy(source, target, length)
        if self._copies_late:
            self._write(target, self._read(source, _WHOLE), _WHOLE)
        else:
            # A state is forked only at its tip, and some such caches abort if given any range.
            end = -1 if self._has_state else self._positions.of(source, length)
            lib.llama_memory_seq_cp(self._cache, source, target, 0, end)

    def truncate(self, slot: int, length: int) -> None:
        if not lib.llama_memory_seq_rm(self._cache, slot, self._positions.of(slot, length), -1):
            raise BackendError(f"this model cannot go back to token {length}")
        self._positions.copy(slot, slot, length)

    def can_resume(self, slot: int, length: int) -> bool:
        is_tip = length == self._length(slot)
        if self._has_state or (self.window and is_tip):
            return bool(is_tip)
        oldest_needed = max(0, self._positions.of(slot, length) - self.window) if self.window else 0
        return bool(0 <= lib.llama_memory_seq_pos_min(self._cache, slot) <= oldest_needed)

    def shift(self, slot: int, start: int, count: int) -> None:
        lib.llama_memory_seq_rm(self._cache, slot, start, start + count)
        lib.llama_memory_seq_add(self._cache, slot, start + count, -1, -count)

    def checkpoint(self, slot: int) -> Saved:
        return self._read(slot, _PARTIAL)

    def resume(self, source: int, target: int, length: int, checkpoint: Saved) -> None:
        try:
            if source != target:
                self.fork(source, target, length)
            # In this order, because a cache refuses to be cut before its state.
            self._write(target, checkpoint, _PARTIAL)
            self.truncate(target, length)
        except (CacheFullError, BackendError):
            self.truncate(target, 0)
            raise

    def trim_window(self, slot: int) -> None:
        """Free the cells that have left the slot's window.

        libllama reuses them only when it has gone round its whole cache. Until then attention
        passes over them, and once a fork shares them they are not reused at all.
        """
        # With no room for the copy, libllama is reusing cells already.
        with suppress(CacheFullError), self._borrowed() as scratch:
            self.resume(slot, scratch, self._length(slot), self.checkpoint(slot))
            self.truncate(slot, 0)
            self.fork(scratch, slot, self._length(scratch))

    def save_tokens(self, slot: int, start: int, end: int) -> Saved:
        cells = self._save_cells(slot, *self._range(slot, start, end))
        return self._positions.saved_with(slot, start, end, cells) if self._mrope else cells

    def restore_tokens(self, slot: int, start: int, end: int, saved: Saved) -> None:
        with self._borrowed() as scratch:
            self._write(scratch, cells_of(saved) if self._mrope else saved, _WHOLE)
            if self._mrope:
                self._positions.restore(slot, start, end, saved)
            lib.llama_memory_seq_cp(self._cache, scratch, slot, *self._range(slot, start, end))

    def saved_bytes(self, slot: int) -> int:
        return int(lib.llama_state_seq_get_size(self._context, slot))

    def _range(self, slot: int, start: int, end: int) -> tuple[int, int]:
        return self._positions.of(slot, start), self._positions.of(slot, end)

    def _save_cells(self, slot: int, start: int, end: int) -> Saved:
        with self._borrowed() as scratch:
            lib.llama_memory_seq_cp(self._cache, slot, scratch, start, end)
            if self._has_state:
                self._write(scratch, self._blank, _PARTIAL)
            saved = self._read(scratch, _WHOLE)
            partial = lib.llama_state_seq_get_size_ext(self._context, scratch, _PARTIAL)
        if partial == len(self._blank):
            return saved
        # Loading a blank does not clear a window. Its cells come last, and are cut off instead.
        kept = len(saved) - partial + _HEADER_BYTES
        return np.concatenate([saved[:kept], self._blank[_HEADER_BYTES:]])

    @contextmanager
    def _borrowed(self) -> Iterator[int]:
        try:
            yield self._scratch
        finally:
            self.truncate(self._scratch, 0)

    def _length(self, slot: int) -> int:
        return self._positions.length(slot, lib.llama_memory_seq_pos_max(self._cache, slot))

    def _read(self, slot: int, part: int) -> Saved:
        size = lib.llama_state_seq_get_size_ext(self._context, slot, part)
        saved = np.empty(size, np.uint8)
        if not lib.llama_state_seq_get_data_ext(self._context, _pointer(saved), size, slot, part):
            raise BackendError(f"libllama cannot save a sequence: {take_error()}")
        return saved

    def _write(self, slot: int, saved: Saved, part: int) -> None:
        # Or an older error would be taken for the cause.
        take_error()
        if lib.llama_state_seq_set_data_ext(self._context, _pointer(saved), len(saved), slot, part):
            return
        if "available cells" in (cause := take_error()):
            raise CacheFullError
        raise BackendError(f"libllama cannot restore a sequence: {cause}")


def _pointer(saved: Saved) -> Any:
    return saved.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))

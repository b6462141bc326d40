"""The libllama context that runs a draft head."""

import ctypes
from typing import NamedTuple

import numpy as np

from backends.engine.sampler import Floats
from backends.errors import BackendError
from backends.llamacpp.context import Context
from backends.llamacpp.library import lib

_FLOATS = ctypes.POINTER(ctypes.c_float)


class Row(NamedTuple):
    slot: int
    position: int
    token: int
    # The hidden state from before the token.
    state: Floats


class Guess(NamedTuple):
    token: int
    logprob: float
    state: Floats


class HeadContext(Context):
    def read(self, rows: list[Row]) -> None:
        size = lib.llama_n_batch(self.handle)
        for at in range(0, len(rows), size):
            self._run(rows[at : at + size], guesses=False)

    def guess(self, rows: list[Row], vocabulary: int) -> list[Guess]:
        """In a pass of their own: beside rows that are only read, Qwen's give the wrong states."""
        self._run(rows, guesses=True)
        return [self._guess(at, vocabulary, len(row.state)) for at, row in enumerate(rows)]

    def _run(self, rows: list[Row], *, guesses: bool) -> None:
        lib.llama_batch_ext_clear(self._batch)
        for row in rows:
            index = lib.llama_batch_ext_add_token(self._batch, row.slot, row.token)
            state = lib.llama_embd(row.state.ctypes.data_as(_FLOATS), 1, len(row.state))
            if index < 0 or not lib.llama_batch_ext_set_embd_state(self._batch, index, state):
                raise BackendError("libllama refused a draft head's input")
            position = lib.llama_pos(row.position)
            lib.llama_batch_ext_set_pos(self._batch, index, ctypes.byref(position))
            lib.llama_batch_ext_set_output_logits(self._batch, index, guesses)
        if status := lib.llama_process(self.handle, lib.LLAMA_PROCESS_TYPE_DECODE, self._batch):
            raise BackendError(f"a draft head failed with status {status}")

    def _guess(self, index: int, vocabulary: int, width: int) -> Guess:
        logits = np.ctypeslib.as_array(lib.llama_get_logits_ith(self.handle, index), (vocabulary,))
        state = lib.llama_get_embeddings_nextn_ith(self.handle, index)
        token = int(logits.argmax())
        logprob = -np.log(np.exp(logits - logits[token]).sum())
        return Guess(token, float(logprob), np.ctypeslib.as_array(state, (width,)).copy())

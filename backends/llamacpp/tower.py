"""The Tower over libmtmd. Importing it fails where llama-cpp-python was built without that."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from ctypes import c_size_t, c_void_p
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image as Picture

from backends.base import Detail
from backends.engine.runtime import Tile
from backends.engine.sampler import Floats
from backends.errors import BackendError, LoadError, RequestError
from backends.llamacpp.context import FLASH_ATTENTION
from backends.llamacpp.library import lib, log_callback, take_error
from backends.llamacpp.model import GGUFModel
from backends.spec import ModelSpec
from backends.system.hardware import usable_cores

_BYTES = ctypes.POINTER(ctypes.c_uint8)
_LOW_DETAIL_SIDE = 512
# The usual sizes of a tile. A picture of that size is not cut.
_TILE_SIDES = (448, 384, 336, 224)
# For a model that cuts up any picture. Its overview is square anyway, and the tiles that are not
# used take less time to prepare.
_ONE_ROW = 4 * _LOW_DETAIL_SIDE, _LOW_DETAIL_SIDE
# Pausing splits the graph, so it is not done after every node.
_NODES_BETWEEN_PAUSES = 8
# libllama refuses a pass that has both tokens and embeddings for these.
_UNMIXED = ("cogvlm", "deepseek41", "inkling2", "inkling2-loop")

# Only after `library`, which must be the one to load ggml.
mtmd = import_module("llama_cpp.mtmd_cpp")
mtmd.mtmd_log_set(log_callback, c_void_p(0))


class _Chunks:
    """What libmtmd makes of one picture. Without its pixels, they can only be counted."""

    def __init__(self, context: Any, size: tuple[int, int], pixels: bytes | None = None) -> None:
        handle = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, handle)
        bitmap = mtmd.mtmd_bitmap_init(*size, ctypes.cast(ctypes.c_char_p(pixels), _BYTES))
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        failed = mtmd.mtmd_tokenize(context, handle, text, (c_void_p * 1)(bitmap), 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            raise RequestError(f"cannot be read by this model ({take_error()})")
        count = mtmd.mtmd_input_chunks_size(handle)
        self.all = [mtmd.mtmd_input_chunks_get(handle, at) for at in range(count)]
        self.tiles = [each for each in self.all if mtmd.mtmd_input_chunk_get_tokens_image(each)]

    @property
    def longest_tile(self) -> int:
        return int(max(map(mtmd.mtmd_input_chunk_get_n_tokens, self.tiles)))


class Grid(NamedTuple):
    # It keeps the memory that `tokens` points to.
    chunks: _Chunks
    tokens: Any
    attends_both_ways: bool

    def position(self, first: int, offset: int) -> tuple[int, int, int, int]:
        """In libllama's order. A model without M-RoPE reads only the first."""
        at = mtmd.mtmd_image_tokens_get_decoder_pos(self.tokens, first, offset)
        return at.t, at.y, at.x, at.z


class LlamaTower:
    def __init__(
        self, path: Path, model: GGUFModel, spec: ModelSpec, batch_tokens: int, gpu: int | None
    ) -> None:
        self.path = path
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.device, params.print_timings = gpu is not None, gpu, False
        params.n_threads = spec.threads or usable_cores()
        params.flash_attn_type = FLASH_ATTENTION[spec.flash_attention]
        params.cb_eval = self._callback = lib.ggml_backend_sched_eval_callback(self._after_node)
        # Only while a tile is being encoded.
        self._pause: Callable[[], None] | None = None
        self._interruption: BaseException | None = None
        self._nodes = 0
        take_error()
        if not (handle := mtmd.mtmd_init_from_file(os.fsencode(path), model.handle, params)):
            raise LoadError(f"the projector {path.name} cannot be loaded ({take_error()})")
        if not mtmd.mtmd_support_vision(handle):
            mtmd.mtmd_free(handle)
            raise LoadError(f"the projector {path.name} is not for images")
        self.handle, self._model, self._batch_tokens = handle, model, batch_tokens
        self.uses_mrope: bool = mtmd.mtmd_decode_use_mrope(handle)
        self._attends_both_ways: bool = mtmd.mtmd_decode_use_non_causal(handle, None)
        self._is_causal = not self._attends_both_ways and model.architecture not in _UNMIXED

    def lay_out(self, picture: Picture, detail: Detail) -> list[int | Tile]:
        chunks = _Chunks(self.handle, self._size_for(picture.size, detail))
        parts: list[int | Tile] = []
        if detail == "high" or len(chunks.tiles) == 1:
            for chunk in chunks.all:
                parts += [self._tile(chunks, chunk)] if chunk in chunks.tiles else _text(chunk)
            return parts
        # SmolVLM cuts any picture into many tiles, and then shows it whole in a last one.
        before, whole, after = chunks.all[-3:]
        parts += (token for token in _text(before) if self._model.tokenizer.piece(token).strip())
        return [*parts, self._tile(chunks, whole), *_text(after)]

    def encode(
        self, picture: Picture, detail: Detail, pause: Callable[[], None]
    ) -> Iterator[Floats]:
        size = self._size_for(picture.size, detail)
        chunks = _Chunks(self.handle, size, picture.resize(size, reducing_gap=3).tobytes())
        width = lib.llama_model_n_embd_inp(self._model.handle)
        for chunk in chunks.tiles[-1:] if detail == "low" else chunks.tiles:
            pause()
            self._pause = pause
            failed = mtmd.mtmd_encode_chunk(self.handle, chunk)
            interruption, self._pause, self._interruption = self._interruption, None, None
            if interruption:
                raise interruption
            if failed:
                raise BackendError(f"libmtmd cannot encode the image: {take_error()}")
            shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), width
            yield np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self.handle), shape).copy()

    def _size_for(self, size: tuple[int, int], detail: Detail) -> tuple[int, int]:
        if detail == "low":
            size = _scaled(size, min(1, _LOW_DETAIL_SIDE / max(size)))
            sizes = (size, *((side, side) for side in _TILE_SIDES))
            size = next((s for s in sizes if len(_Chunks(self.handle, s).tiles) == 1), _ONE_ROW)
        if self._is_causal:
            return size
        # The whole tile must fit in one pass. Gemma 4's has more tokens for a larger picture.
        scaled = (_scaled(size, 0.95**steps) for steps in range(80))
        fitting = (s for s in scaled if _Chunks(self.handle, s).longest_tile <= self._batch_tokens)
        return next(fitting, size)

    def _tile(self, chunks: _Chunks, chunk: Any) -> Tile:
        grid = Grid(chunks, mtmd.mtmd_input_chunk_get_tokens_image(chunk), self._attends_both_ways)
        tokens = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        return Tile(tokens, mtmd.mtmd_input_chunk_get_n_pos(chunk), self._is_causal, grid)

    def _after_node(self, node: int, is_asking: bool, _: object) -> bool:
        """ggml first asks whether to call back after a node. Then False stops the graph."""
        if self._pause is None:
            return not is_asking
        if is_asking:
            self._nodes += 1
            return self._nodes % _NODES_BETWEEN_PAUSES == 0
        try:
            self._pause()
        except BaseException as error:  # It cannot pass through C.
            self._interruption = error
        return self._interruption is None


def _text(chunk: Any) -> list[int]:
    tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, count := c_size_t())
    return list(tokens[: count.value])


def _scaled(size: tuple[int, int], factor: float) -> tuple[int, int]:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))

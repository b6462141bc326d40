"""The Runtime over a transformers model: packed tokens, and a cache of our own."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from backends.engine.draws import Draw, Drawn, draw_on_host
from backends.engine.runtime import CacheFullError, Chunk, OutOfMemoryError, Saved, Tower
from backends.errors import BackendError
from backends.pytorch import packing
from backends.pytorch.attention import Layer, Step
from backends.pytorch.cache import Cache
from backends.pytorch.cache import bytes_per_token as bytes_per_token
from backends.pytorch.device_sampler import draw_on_device
from backends.pytorch.devices import is_out_of_memory, upload
from backends.pytorch.experts import group_experts
from backends.pytorch.fusion import rope_frequencies
from backends.pytorch.graphs import DecodeGraphs
from backends.pytorch.layer_ops import LayerOps
from backends.pytorch.limits import Limits as Limits
from backends.pytorch.lora import AdaptedOps, Adapters
from backends.pytorch.mixers import mixing
from backends.pytorch.quantized.layers import use_kernels

Path = Literal["graphs", "triton", "sdpa"]

# A graph reads the cache once for each token, which for a longer chunk costs more than it saves.
_LONGEST_GRAPH_CHUNK = 32
_NO_MEMORY = "the device ran out of memory; lower `batch_tokens` or `memory_fraction`"


class TorchTower(Tower, Protocol):
    def inputs(
        self, chunks: Sequence[Chunk], tokens: Tensor, positions: Tensor
    ) -> AbstractContextManager[dict[str, Tensor]]:
        """The model's inputs for a pass that has tiles, from those that text would have."""


class TorchRuntime:
    mixes_adapters = True
    use_threads = staticmethod(torch.set_num_threads)

    def __init__(self, model: Any, layers: Sequence[Layer], limits: Limits) -> None:
        self.cache = cache = Cache(model, layers, limits)
        self.cells, self.slots = cache.groups[0].cells, cache.slots
        self.can_resume, self.truncate = cache.can_resume, cache.truncate
        self.max_running = limits.max_running
        self.capacity = limits.cache_tokens
        self.batch_tokens = limits.batch_tokens
        self.batch_rows = min(max(limits.max_running, 64), limits.batch_tokens)
        self.rewinds = cache.states is None
        self.needs_checkpoints = bool(cache.states or cache.groups[1:])
        self.checkpoint_bytes = limits.checkpoint_bytes
        self.path: Path = "sdpa"
        self.tower: TorchTower | None = None
        self._model = model
        self._context = limits.context
        self._device: torch.device = model.device
        self.cache_format = f"torch {torch.__version__} {model.dtype} {limits.kv_cache}"
        self.cache_format += getattr(model, "quantization_label", "")
        self.cache_format += " without windows" * len(cache.groups[1:])
        self._adapters = Adapters(model)
        self.load_adapter, self.drop_adapter = self._adapters.load, self._adapters.drop
        self._frequencies = rope_frequencies(model)
        self.can_shift = self._frequencies is not None and not self.needs_checkpoints
        self._graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def use(self, path: Path) -> None:
        """Choose which kernels run. Every slot must be empty."""
        self.path, self._graphs = path, None
        group_experts(self._model, use_kernels=path != "sdpa")
        use_kernels(self._model, path != "sdpa")
        for group in self.cache.groups:
            group.table = None
            if path != "sdpa":
                shape = (self.slots + 1, self._context)
                group.table = torch.zeros(shape, dtype=torch.int32, device=self._device)
        if path == "graphs":
            padding = packing.padding(self.cache)
            self._graphs = DecodeGraphs(self._run, padding, self.max_running, self._device)

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        self.cache.make_room(chunks)
        columns = packing.pack(chunks, self.cache)
        with self._undone_if_memory_runs_out(chunks, may_spoil=not self.rewinds):
            self._adapters.activate(chunks)
            is_plain = not self._adapters.any_active and all(
                len(chunk.tokens) <= _LONGEST_GRAPH_CHUNK and not chunk.tiles for chunk in chunks
            )
            if not (self._graphs and is_plain and columns.shape[1] <= self._graphs.largest):
                return self._run(upload(columns, np.int64, self._device), chunks)
            logits = self._graphs(columns)
            if len(logits) == sum(chunk.rows for chunk in chunks):
                return logits
            return logits[self._wanted(chunks)]

    @torch.inference_mode()
    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[Drawn | None]:
        try:
            if self.path != "sdpa" or self._device.type == "cuda":
                return self._draw_on_device(logits, draws)
            return draw_on_host(logits.float().cpu().numpy(), draws)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise BackendError("the device ran out of memory while sampling") from error
            raise

    @torch.inference_mode()
    def fork(self, source: int, target: int, length: int) -> None:
        self.cache.fork(source, target, length)

    @torch.inference_mode()
    def shift(self, slot: int, start: int, count: int) -> None:
        assert self._frequencies is not None
        self.cache.shift(slot, start, count, self._frequencies)

    @torch.inference_mode()
    def save_tokens(self, slot: int, start: int, end: int) -> Saved:
        with self._undone_if_memory_runs_out([]):
            return self.cache.save_tokens(slot, start, end)

    @torch.inference_mode()
    def restore_tokens(self, slot: int, start: int, end: int, saved: Saved) -> None:
        with self._undone_if_memory_runs_out([Chunk(slot, start, [], 0)]):
            self.cache.restore_tokens(slot, start, end, saved)

    @torch.inference_mode()
    def checkpoint(self, slot: int) -> Saved:
        with self._undone_if_memory_runs_out([]):
            return self.cache.checkpoint(slot)

    @torch.inference_mode()
    def resume(self, source: int, target: int, length: int, checkpoint: Saved) -> None:
        try:
            with self._undone_if_memory_runs_out([]):
                self.cache.resume(source, target, length, checkpoint)
        except (CacheFullError, BackendError):
            self.truncate(target, 0)
            raise

    @contextmanager
    def _undone_if_memory_runs_out(
        self, chunks: Sequence[Chunk], *, may_spoil: bool = False
    ) -> Iterator[None]:
        """Any other error may have spoilt the device, and is left to restart the worker."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            for chunk in chunks:
                self.truncate(chunk.slot, chunk.start)
            # States change in place, so then none of the chunks can be tried again.
            raise (BackendError if may_spoil else OutOfMemoryError)(_NO_MEMORY) from error

    def _draw_on_device(self, logits: Tensor, draws: Sequence[Draw]) -> list[Drawn | None]:
        return draw_on_device(logits, draws)

    def _wanted(self, chunks: Sequence[Chunk]) -> Tensor:
        ends = zip(chunks, accumulate(len(chunk.tokens) for chunk in chunks), strict=True)
        rows = [at for chunk, end in ends for at in range(end - chunk.rows, end)]
        return upload(rows, np.int64, self._device)

    def _ops(self, cells: Tensor) -> LayerOps:
        if self._adapters.any_active:
            return AdaptedOps(cells, self._adapters)
        if self.path == "sdpa":
            return LayerOps(cells)
        from backends.pytorch.triton_ops import TritonOps

        return TritonOps(cells)

    def _run(self, inputs: Tensor, chunks: Sequence[Chunk] = ()) -> Tensor:
        """With no `chunks` it can be captured in a graph, and gives every token's logits."""
        layout = packing.Layout(self.cache, inputs, chunks)
        step = Step(layout.calls(), self._ops(inputs[packing.CELLS]))
        # 0 is transformers' way to ask for all the rows.
        rows = self._wanted(chunks) if chunks else 0
        with self._model_inputs(inputs, chunks) as given, mixing(layout.recurrence()):
            output = self._model(**given, use_cache=False, logits_to_keep=rows, step=step)
        logits: Tensor = output.logits[0]
        return logits

    def _model_inputs(
        self, inputs: Tensor, chunks: Sequence[Chunk]
    ) -> AbstractContextManager[dict[str, Tensor]]:
        tokens, positions = inputs[packing.TOKENS, None], inputs[packing.POSITIONS, None]
        if self.tower and any(chunk.tiles for chunk in chunks):
            return self.tower.inputs(chunks, tokens, positions)
        return nullcontext({"input_ids": tokens, "position_ids": positions})

"""The Runtime over a transformers model: packed tokens and a pool of keys and values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.engine.draws import Draw, Drawn, draw_on_host
from backends.engine.runtime import CacheFullError, Chunk, OutOfMemoryError, Saved
from backends.errors import BackendError
from backends.pytorch.attention import Layer, Method, Step
from backends.pytorch.cells import CellTable
from backends.pytorch.device_sampler import draw_on_device
from backends.pytorch.devices import is_out_of_memory, upload
from backends.pytorch.fusion import rope_frequencies
from backends.pytorch.graphs import DecodeGraphs
from backends.pytorch.layer_ops import LayerOps
from backends.pytorch.lora import AdaptedOps, Adapters
from backends.pytorch.pool import Pool
from backends.pytorch.saving import CellCopier
from backends.pytorch.sdpa import SDPAMethod, Span

if TYPE_CHECKING:
    from backends.spec import KVCache

Path = Literal["graphs", "triton", "sdpa"]

# The rows of a step's inputs, which has a column for each token.
_TOKENS, _POSITIONS, _CELLS, _SLOTS = range(4)
# A graph reads the cache once for each token, which for a longer chunk costs more than it saves.
_LONGEST_GRAPH_CHUNK = 32


@dataclass(frozen=True)
class Limits:
    context: int
    cache_tokens: int
    max_running: int
    batch_tokens: int
    kv_cache: "KVCache" = "auto"


def bytes_per_token(layers: Sequence[Layer], dtype: torch.dtype, kind: "KVCache" = "auto") -> int:
    shapes = [(1, layer.kv_heads, layer.head_size) for layer in layers]
    return sum(Pool(shape, dtype, torch.device("cpu"), kind).size_bytes for shape in shapes)


class TorchRuntime:
    rewinds = mixes_adapters = True
    use_threads = staticmethod(torch.set_num_threads)

    def __init__(self, model: Any, layers: Sequence[Layer], limits: Limits) -> None:
        self.max_running = limits.max_running
        # A slot costs only its list of cells, so many finished sequences can stay parked.
        self.slots = limits.max_running + 256
        self.capacity = limits.cache_tokens
        self.batch_tokens = limits.batch_tokens
        self.batch_rows = min(max(limits.max_running, 64), limits.batch_tokens)
        self.path: Path = "sdpa"
        self.cells = CellTable(limits.cache_tokens, self.slots)
        self._model = model
        self._layers = layers
        self._limits = limits
        self._device: torch.device = model.device
        # One more cell than the table knows of, for a graph's padding to write to.
        shapes = [(limits.cache_tokens + 1, each.kv_heads, each.head_size) for each in layers]
        self._pools = [Pool(shape, model.dtype, model.device, limits.kv_cache) for shape in shapes]
        self._copier = CellCopier(self._pools, self._device)
        self.cache_format = f"torch {torch.__version__} {model.dtype} {limits.kv_cache}"
        self._adapters = Adapters(model)
        self.load_adapter, self.drop_adapter = self._adapters.load, self._adapters.drop
        self._frequencies = rope_frequencies(model)
        self.can_shift = self._frequencies is not None
        # The kernels' copy of `cells`, on the device.
        self._table: Tensor | None = None
        self._graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def use(self, path: Path) -> None:
        """Choose how attention runs. Every slot must be empty."""
        self.path, self._table, self._graphs = path, None, None
        if path != "sdpa":
            shape = (self.slots + 1, self._limits.context)
            self._table = torch.zeros(shape, dtype=torch.int32, device=self._device)
        if path == "graphs":
            padding = [0, 0, self._limits.cache_tokens, self.slots]
            self._graphs = DecodeGraphs(self._decode, padding, self.max_running, self._device)

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        counts = [len(chunk.tokens) for chunk in chunks]
        if sum(counts) > self.cells.free:
            raise CacheFullError
        inputs = self._allocate(chunks, counts)
        with self._undone_if_memory_runs_out(chunks):
            self._adapters.activate(chunks)
            is_short = max(counts) <= _LONGEST_GRAPH_CHUNK and not self._adapters.any_active
            if not (self._graphs and is_short and sum(counts) <= self._graphs.largest):
                return self._forward_eagerly(chunks, counts, inputs)
            logits = self._graphs(inputs)
            if len(logits) == sum(chunk.rows for chunk in chunks):
                return logits
            return logits[self._wanted(chunks, counts)]

    @torch.inference_mode()
    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[Drawn | None]:
        try:
            if self.path != "sdpa" or self._device.type == "cuda":
                return draw_on_device(logits, draws)
            return draw_on_host(logits.float().cpu().numpy(), draws)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise BackendError("the device ran out of memory while sampling") from error
            raise

    @torch.inference_mode()
    def fork(self, source: int, target: int, length: int) -> None:
        self.cells.fork(source, target, length)
        if self._table is not None:
            self._table[target, :length] = self._table[source, :length]

    def truncate(self, slot: int, length: int) -> None:
        self.cells.truncate(slot, length)

    def can_resume(self, slot: int, length: int) -> bool:
        # Cells that have left a sliding window are kept, so any prefix will do.
        return length <= len(self.cells.cells(slot))

    @torch.inference_mode()
    def shift(self, slot: int, start: int, count: int) -> None:
        assert self._frequencies is not None
        self.cells.remove(slot, start, count)
        moved = upload(self.cells.cells(slot)[start:].copy(), np.int64, self._device)
        for pool in self._pools:
            pool.rotate_keys(moved, -count * self._frequencies.float())
        if self._table is not None:
            self._table[slot, start : start + len(moved)] = moved

    @torch.inference_mode()
    def save_tokens(self, slot: int, start: int, end: int) -> Saved:
        with self._undone_if_memory_runs_out([]):
            return self._copier.save(self.cells.cells(slot)[start:end], start)

    @torch.inference_mode()
    def restore_tokens(self, slot: int, start: int, end: int, saved: Saved) -> None:
        if end - start > self.cells.free:
            raise CacheFullError
        with self._undone_if_memory_runs_out([Chunk(slot, start, [], 0)]):
            rows = self._copier.unpack(saved, start, end)
            self.cells.append(slot, cells := self.cells.allocate(end - start))
            places = upload(cells, np.int64, self._device)
            self._copier.write(places, rows)
            if self._table is not None:
                self._table[slot, start:end] = places

    def _allocate(self, chunks: Sequence[Chunk], counts: list[int]) -> NDArray[np.int64]:
        inputs = np.empty((4, sum(counts)), np.int64)
        inputs[_TOKENS] = [token for chunk in chunks for token in chunk.tokens]
        inputs[_POSITIONS] = [c.start + i for c in chunks for i in range(len(c.tokens))]
        inputs[_SLOTS] = np.repeat([chunk.slot for chunk in chunks], counts)
        cells = inputs[_CELLS] = self.cells.allocate(sum(counts))
        for chunk, count, end in zip(chunks, counts, accumulate(counts), strict=True):
            self.cells.append(chunk.slot, cells[end - count : end])
        return inputs

    @contextmanager
    def _undone_if_memory_runs_out(self, chunks: Sequence[Chunk]) -> Iterator[None]:
        """Any other error may have spoilt the device, and is left to restart the worker."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            for chunk in chunks:
                self.cells.truncate(chunk.slot, chunk.start)
            raise OutOfMemoryError(
                "the device ran out of memory; lower `batch_tokens` or `memory_fraction`"
            ) from error

    def _forward_eagerly(
        self, chunks: Sequence[Chunk], counts: list[int], columns: NDArray[np.int64]
    ) -> Tensor:
        ends = list(accumulate(counts))
        inputs = upload(columns, np.int64, self._device)
        if self._table is None:
            spans = [
                Span(end - count, count, self.cells.cells(chunk.slot))
                for chunk, count, end in zip(chunks, counts, ends, strict=True)
            ]
            method: Method = SDPAMethod(spans)
        else:
            method = self._triton_method(inputs, counts)
        return self._run(inputs, method, self._wanted(chunks, counts))

    def _wanted(self, chunks: Sequence[Chunk], counts: list[int]) -> Tensor:
        ends = zip(chunks, accumulate(counts), strict=True)
        rows = [at for chunk, end in ends for at in range(end - chunk.rows, end)]
        return upload(rows, np.int64, self._device)

    def _decode(self, inputs: Tensor) -> Tensor:
        """Each token by itself, with nothing read from the host, so that it can be captured."""
        return self._run(inputs, self._triton_method(inputs, None), rows=0)

    def _triton_method(self, inputs: Tensor, counts: list[int] | None) -> Method:
        from backends.pytorch.triton_method import TritonMethod, block_tokens, lay_out

        assert self._table is not None
        self._table[inputs[_SLOTS], inputs[_POSITIONS]] = inputs[_CELLS].int()
        size = block_tokens(self._layers)
        if counts is None:
            firsts = torch.arange(inputs.shape[1], device=self._device)
            decode, prefill = torch.stack([firsts, torch.ones_like(firsts)], 1).view(-1), firsts[:0]
        else:
            decode, prefill = (
                upload(each, np.int64, self._device) for each in lay_out(counts, size)
            )
        return TritonMethod(self._table, inputs[_SLOTS], inputs[_POSITIONS], decode, prefill, size)

    def _ops(self, cells: Tensor) -> LayerOps:
        if self._adapters.any_active:
            return AdaptedOps(cells, self._adapters)
        if self.path == "sdpa":
            return LayerOps(cells)
        from backends.pytorch.triton_ops import TritonOps

        return TritonOps(cells)

    def _run(self, inputs: Tensor, method: Method, rows: Tensor | int) -> Tensor:
        """`rows` = 0 is transformers' way to ask for all of them."""
        output = self._model(
            input_ids=inputs[_TOKENS, None],
            position_ids=inputs[_POSITIONS, None],
            use_cache=False,
            logits_to_keep=rows,
            step=Step(self._layers, self._pools, method, self._ops(inputs[_CELLS])),
        )
        logits: Tensor = output.logits[0]
        return logits

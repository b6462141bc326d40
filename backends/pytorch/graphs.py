"""Decode steps as CUDA graphs: one for each of a few batch sizes, over fixed buffers."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.pytorch.devices import upload
from backends.pytorch.packing import TOKENS

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 384, 512)


class DecodeGraphs:
    def __init__(
        self,
        decode: Callable[[Tensor], Tensor],
        padding: list[int],
        most: int,
        device: torch.device,
    ) -> None:
        """`decode` maps [fields, batch] to logits. A column of `padding` touches no real slot."""
        self.largest = min(most, _SIZES[-1])
        self._sizes = [size for size in _SIZES if size < self.largest] + [self.largest]
        self._decode = decode
        self._padding = np.array(padding)[:, None]
        self._inputs = upload(self._padding.repeat(self.largest, 1), np.int64, device)
        self._logits = decode(self._inputs).clone()
        # Without CUDA the same buffers are run through eagerly, which is how tests reach them.
        self._replays: dict[int, Callable[[], None]] = {
            size: partial(self._run, size) for size in self._sizes
        }
        if device.type == "cuda":
            memory = torch.cuda.graph_pool_handle()
            # The largest goes first, so that the others fit in the memory that it leaves.
            for size in reversed(self._sizes):
                self._replays[size] = self._capture(size, memory)

    def __call__(self, inputs: NDArray[np.int64], tokens: Tensor | None = None) -> Tensor:
        """`tokens`, which are on the device already, replace those of `inputs`."""
        count = inputs.shape[1]
        padded = self._padding.repeat(self.largest, 1)
        padded[:, :count] = inputs
        self._inputs.copy_(upload(padded, np.int64, self._inputs.device))
        if tokens is not None:
            self._inputs[TOKENS, :count] = tokens
        self._replays[self._sizes[bisect_left(self._sizes, count)]]()
        return self._logits[:count]

    def _run(self, size: int) -> None:
        self._logits[:size] = self._decode(self._inputs[:, :size])

    def _capture(self, size: int, memory: "torch.cuda._POOL_HANDLE") -> Callable[[], None]:
        # The first run compiles kernels. The second raises if the model waits for the device,
        # as some expert routers do; inside a capture that would leave CUDA in a bad state.
        self._run(size)
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._run(size)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory):
            self._run(size)
        return graph.replay

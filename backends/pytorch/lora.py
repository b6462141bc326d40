"""LoRA adapters beside the base weights. Each token of a pass may have its own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from backends.artifacts.adapters import locate_adapter
from backends.base import Adapter
from backends.engine.runtime import Chunk
from backends.errors import LoadError
from backends.pytorch.devices import upload
from backends.pytorch.fusion import FusedLayer
from backends.pytorch.layer_ops import LayerOps, Norm
from backends.pytorch.linear import Projection
from backends.pytorch.quantized.layers import QuantizedLinear

# For each module's name: the transposes of its factors, down and up.
Weights = dict[str, tuple[Tensor, Tensor]]


class Adapters:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._loaded: dict[str, Weights] = {}
        self._hooked: set[str] = set()
        # For the pass that is running: each adapter with its tokens, and with its rows of logits.
        self._active: list[tuple[Weights, Tensor | slice, Tensor | slice]] = []

    @property
    def any_active(self) -> bool:
        return bool(self._active)

    def load(self, adapter: Adapter) -> None:
        from backends.artifacts.peft_files import read_peft

        path = locate_adapter(adapter.folder, adapter.path)
        if path.is_file():
            raise LoadError("the torch backend takes PEFT folders, and GGUF adapters need llama")
        linears, shapes = self._projections()
        place = {"device": self._model.device, "dtype": self._model.dtype}
        weights = self._loaded[adapter.key] = {
            name: (torch.from_numpy(down).to(**place).T, torch.from_numpy(up).to(**place).T)
            for name, (down, up) in read_peft(path, shapes.get, adapter.scale).items()
        }
        for name in (weights.keys() & linears.keys()) - self._hooked:
            linears[name].register_forward_hook(partial(self._after_linear, name))
            self._hooked.add(name)

    def drop(self, key: str) -> None:
        del self._loaded[key]
        self._active = []

    def activate(self, chunks: Sequence[Chunk]) -> None:
        self._active = []
        for key in {chunk.adapter for chunk in chunks} - {""}:
            own = [chunk.adapter == key for chunk in chunks]
            tokens = self._indices(own, [len(chunk.tokens) for chunk in chunks])
            rows = self._indices(own, [chunk.rows for chunk in chunks])
            self._active.append((self._loaded[key], tokens, rows))

    def add(self, name: str, inputs: Tensor, outputs: Tensor, *, is_head: bool = False) -> None:
        for weights, tokens, rows in self._active:
            if factors := weights.get(name):
                own = rows if is_head else tokens
                outputs[own] += inputs[own] @ factors[0] @ factors[1]

    def _after_linear(self, name: str, module: nn.Module, inputs: Any, outputs: Tensor) -> None:
        if self._active and outputs.numel():
            flat = inputs[0].flatten(0, -2), outputs.view(-1, outputs.shape[-1])
            self.add(name, *flat, is_head=module is self._model.get_output_embeddings())

    def _indices(self, own: list[bool], counts: list[int]) -> Tensor | slice:
        if all(own):
            return slice(None)
        return upload(np.flatnonzero(np.repeat(own, counts)), np.int64, self._model.device)

    def _projections(self) -> tuple[dict[str, nn.Module], dict[str, tuple[int, ...]]]:
        """Not experts, which see only some of a pass's tokens."""
        linears, shapes = dict[str, nn.Module](), dict[str, tuple[int, ...]]()
        for name, module in self._model.named_modules():
            if isinstance(module, FusedLayer):
                for projection in module.projections:
                    for part, span in projection.parts.items():
                        shapes[part] = span.stop - span.start, projection.weight.shape[1]
            elif isinstance(module, QuantizedLinear) and len(module.shape) == 2:
                linears[name], shapes[name] = module, module.shape
            elif isinstance(module, nn.Linear | Conv1D) and ".experts" not in name:
                order = -1 if isinstance(module, Conv1D) else 1
                linears[name], shapes[name] = module, tuple(module.weight.shape)[::order]
        return linears, shapes


class AdaptedOps(LayerOps):
    def __init__(self, cells: Tensor, adapters: Adapters) -> None:
        super().__init__(cells)
        self._adapters = adapters

    def project(self, hidden: Tensor, norm: Norm, projection: Projection) -> Tensor:
        inputs = norm.apply(hidden)
        outputs = projection.apply(inputs)
        self._adapt(projection, inputs, outputs)
        return outputs

    def add_projected(self, hidden: Tensor, inputs: Tensor, projection: Projection) -> None:
        projection.add_to(hidden, inputs)
        self._adapt(projection, inputs, hidden)

    def _adapt(self, projection: Projection, inputs: Tensor, outputs: Tensor) -> None:
        for name, columns in projection.parts.items():
            self._adapters.add(name, inputs, outputs[:, columns])

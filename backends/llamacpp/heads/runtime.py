"""The llama runtime, with a draft head that is told of each change to its slots."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from backends.engine.runtime import Chunk, Saved
from backends.engine.sampler import Floats
from backends.llamacpp.heads.head import LlamaHead
from backends.llamacpp.model import GGUFModel
from backends.llamacpp.runtime import LlamaRuntime
from backends.llamacpp.sizing import sizing
from backends.spec import ModelSpec

if TYPE_CHECKING:
    from backends.llamacpp.tower import LlamaTower


class RuntimeWithHead(LlamaRuntime):
    def __init__(
        self,
        model: GGUFModel,
        spec: ModelSpec,
        context: int,
        tower: "LlamaTower | None",
        head_weights: GGUFModel,
    ) -> None:
        super().__init__(model, spec, context, tower)
        settings = sizing(model, spec, context).settings
        self.head = LlamaHead(head_weights, spec, self._context, settings)
        self.fork, self.truncate, self.resume = self._fork, self._truncate, self._resume
        self.use_threads = self._use_threads

    def _process(self, chunks: Sequence[Chunk]) -> Floats:
        logits = super()._process(chunks)
        self.head.follow(chunks)
        return logits

    def _fork(self, source: int, target: int, length: int) -> None:
        self._memory.fork(source, target, length)
        self.head.fork(source, target, length)

    def _truncate(self, slot: int, length: int) -> None:
        self._memory.truncate(slot, length)
        self.head.truncate(slot, length)

    def _resume(self, source: int, target: int, length: int, checkpoint: Saved) -> None:
        self._memory.resume(source, target, length, checkpoint)
        if source == target:
            self.head.truncate(target, length)
        else:
            self.head.fork(source, target, length)

    def _use_threads(self, count: int) -> None:
        self._context.use_threads(count)
        self.head.use_threads(count)

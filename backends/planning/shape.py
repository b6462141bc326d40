"""What takes memory in a model, in bytes, as a backend describes it to the planner."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

# Coding agents open with over 10,000 tokens, so layers leave the GPU before the context is cut.
WORKING_CONTEXT = 32_768
# What a model falls back on beside others, and all that an embedder gives up layers for.
MODEST_CONTEXT = 8192
LEAST_CONTEXT = 2048


def bits_of(quantization: str) -> float:
    """Roughly what a weight takes in a GGUF format, over a whole model."""
    number = re.search(r"\d+", quantization)
    nominal = int(number[0]) if number else 8
    return {2: 3.2, 3: 4.0, 4: 4.9, 5: 5.7, 6: 6.6, 8: 8.5}.get(nominal, nominal)


def usual_cache(context: int) -> int:
    """Room for one full context, and for other requests and finished prompts beside it."""
    return context + min(context, WORKING_CONTEXT)


@dataclass(frozen=True, slots=True)
class Buffer:
    """Memory that grows with the cache's tokens. A window's stops, and a state's never starts."""

    fixed: float = 0
    per_token: float = 0
    most: float = float("inf")

    def size(self, tokens: int) -> int:
        return int(min(self.most, self.fixed + self.per_token * tokens))

    def scaled(self, factor: float) -> "Buffer":
        return Buffer(self.fixed * factor, self.per_token * factor, self.most * factor)


@dataclass(frozen=True, slots=True)
class Layer:
    # Without its experts.
    weights: int
    experts: int = 0
    caches: tuple[Buffer, ...] = ()

    def cache_size(self, tokens: int) -> int:
        return sum(cache.size(tokens) for cache in self.caches)


@dataclass(frozen=True, slots=True)
class Shape:
    trained_context: int
    layers: tuple[Layer, ...]
    # What stays in main memory wherever the layers go, and what follows the last layer.
    input_weights: int = 0
    output_weights: int = 0
    # An embedding table that is also the output matrix, of which a GPU needs its own copy.
    tied_weights: int = 0
    # What a step works in, on each device that has layers.
    scratch: Buffer = Buffer()
    # The process, with its tokenizer, its logits and its records of the cache.
    overhead: Buffer = Buffer()
    parameters: int = 0
    max_running: int = 1
    # Less than it can take, if its authors use less.
    intended_context: int | None = None
    # An embedder has no cache to keep: its `tokens` are those of one input.
    generates: bool = True
    # False if the backend can only put all of it on one GPU.
    is_divisible: bool = True
    # The most tokens that its cache should hold, for a given context.
    wanted_cache: Callable[[int], int] = usual_cache

    @property
    def weights(self) -> int:
        in_layers = sum(layer.weights + layer.experts for layer in self.layers)
        return self.input_weights + in_layers + self.output_weights

    @property
    def experts(self) -> int:
        return sum(layer.experts for layer in self.layers)

    def cache_size(self, tokens: int) -> int:
        return sum(layer.cache_size(tokens) for layer in self.layers)

    def with_caches_scaled(self, factor: float) -> "Shape":
        def scaled(layer: Layer) -> Layer:
            caches = (cache.scaled(factor) if cache.per_token else cache for cache in layer.caches)
            return replace(layer, caches=tuple(caches))

        return replace(self, layers=tuple(map(scaled, self.layers)))

"""Which device holds each layer, for a cache of a given size."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from backends.planning.memory import Memory
from backends.planning.shape import Shape
from backends.spec import ModelSpec


class Offload(NamedTuple):
    # The last so many layers are on GPUs. The output counts as a layer, as it does in llama.cpp.
    gpu_layers: int
    # The first so many layers keep their experts in main memory.
    cpu_experts: int


class Placement(NamedTuple):
    offload: Offload
    # For each GPU.
    layers: tuple[int, ...]
    gpu_bytes: tuple[int, ...]
    host_bytes: int

    def fits_gpus(self, memory: Memory) -> bool:
        return all(need <= free for need, free in zip(self.gpu_bytes, memory.gpus, strict=True))

    def fits(self, memory: Memory) -> bool:
        return self.fits_gpus(memory) and self.host_bytes <= memory.host


def best_placement(shape: Shape, memory: Memory, spec: ModelSpec, tokens: int) -> Placement:
    """The one that leaves the least to the CPU. It may not fit."""
    for offload in _offloads(shape, memory, spec):
        if (placement := place(shape, memory, spec, tokens, offload)).fits_gpus(memory):
            break
    return placement


def _offloads(shape: Shape, memory: Memory, spec: ModelSpec) -> Iterator[Offload]:
    """Experts leave the GPU first: a token reads few of them, and all of everything else."""
    count = len(shape.layers)
    if not (memory.gpus and shape.is_divisible):
        yield Offload(count + 1 if memory.gpus else 0, 0)
        return
    experts = range(count + 1 if shape.experts else 1)
    if shape.experts and spec.cpu_experts is not None:
        experts = range(fixed := min(spec.cpu_experts, count), fixed + 1)
    most = count + 1 if spec.gpu_layers < 0 else min(spec.gpu_layers, count + 1)
    yield from (Offload(most, each) for each in experts)
    if spec.gpu_layers < 0:
        yield from (Offload(each, experts[-1]) for each in reversed(range(most)))


def place(
    shape: Shape, memory: Memory, spec: ModelSpec, tokens: int, offload: Offload
) -> Placement:
    sizes = [
        layer.weights + layer.cache_size(tokens) + layer.experts * (at >= offload.cpu_experts)
        for at, layer in enumerate(shape.layers)
    ]
    sizes = [*sizes, shape.output_weights][len(sizes) + 1 - offload.gpu_layers :]
    scratch = shape.scratch.size(tokens)
    host = shape.weights + shape.cache_size(tokens) + shape.overhead.size(tokens)
    host += 0 if memory.is_unified else -sum(sizes)
    if not sizes:
        nothing = (0,) * len(memory.gpus)
        return Placement(Offload(0, 0), nothing, nothing, host + scratch)
    sizes[-1] += shape.tied_weights
    # The CPU has a buffer of its own, for the steps' inputs and for any layers that it runs.
    host += scratch * (1 + memory.is_unified)
    # To read a prompt, a GPU borrows the experts of one layer at a time.
    scratch += max((layer.experts for layer in shape.layers[: offload.cpu_experts]), default=0)
    for counts in _splits(sizes, [free - scratch for free in memory.gpus], spec):
        parts = (sizes[start:end] for start, end in pairwise([0, *accumulate(counts)]))
        needs = tuple(sum(part) + scratch if part else 0 for part in parts)
        if (placement := Placement(offload, counts, needs, host)).fits_gpus(memory):
            break
    return placement


def _splits(sizes: list[int], room: list[int], spec: ModelSpec) -> Iterator[tuple[int, ...]]:
    """How many layers each GPU could take: in proportion if that fits, else filling each."""
    if any(shares := [*spec.tensor_split, *[0.0] * len(room)][: len(room)]):
        yield _in_proportion(len(sizes), shares)
        return
    yield _in_proportion(len(sizes), [max(1, each) for each in room])
    left, counts = sizes[::-1], []
    for free in reversed(room[1:]):
        counts.append(bisect_right([*accumulate(left)], free))
        left = left[counts[-1] :]
    yield len(left), *reversed(counts)


def _in_proportion(layers: int, shares: Sequence[float]) -> tuple[int, ...]:
    """As libllama reads `tensor_split`."""
    ends = [each / sum(shares) for each in accumulate(shares)]
    owners = [bisect_right(ends, at / layers) for at in range(layers)]
    return tuple(map(owners.count, range(len(shares))))

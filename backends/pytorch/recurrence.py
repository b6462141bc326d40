"""Convolutions and recurrences over one packed row, where each chunk has its slot's state.

Gated DeltaNet and Mamba 2 are one recurrence. Each head has a matrix, which for every token fades,
gains the outer product of a key and a value, and is then read with a query. The delta rule first
takes from the value what the matrix already gives for that key.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from backends.pytorch.states import State

# A longer chunk is read in blocks, as matrix products. The kernel takes all its chunks at once.
_LONGEST_LOOP, _LONGEST_KERNEL_LOOP = 8, 256


def shortest_in_blocks() -> int:
    """The fewest tokens of a chunk that the kernel leaves to another library."""
    return _LONGEST_KERNEL_LOOP + 1


class Terms(NamedTuple):
    """Each has a row for every token. Several heads may share a query and a key."""

    query: Tensor
    key: Tensor
    value: Tensor
    # For each head: the logarithm of what is left of its matrix, and the weight of its value.
    decay: Tensor
    strength: Tensor


class Rule(NamedTuple):
    is_delta: bool
    # From one chunk's terms and its matrices, to its outputs and the new matrices.
    in_blocks: Callable[[Terms, Tensor], tuple[Tensor, Tensor]]


class Run(NamedTuple):
    """A chunk's place in the packed row."""

    first: int
    count: int  # type: ignore[assignment]
    slot: int


@dataclass
class Recurrence:
    """One instance serves one forward pass."""

    states: Mapping[nn.Module, State]
    # The fields of each run, on the device. A run of no tokens is padding.
    firsts: Tensor
    counts: Tensor
    slots: Tensor
    # For each token, its place in its run.
    offsets: Tensor
    # The same runs on the host. A graph has none, and leaves them all to the kernel.
    runs: Sequence[Run]
    has_kernel: bool

    def __post_init__(self) -> None:
        self._places: dict[int, tuple[Tensor, Tensor]] = {}

    def convolve(self, layer: nn.Module, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        """A causal convolution of each channel of [tokens, channels]."""
        held = self.states[layer].inputs
        taps, tails = self._places_for(held.shape[1])
        history = torch.cat([inputs, held[self.slots].flatten(0, 1)])
        weights = convolution.weight[:, 0].T.float()
        outputs = inputs * weights[-1]
        for places, weight in zip(taps, weights[:-1], strict=True):
            outputs.addcmul_(history[places], weight)
        held[self.slots] = history[tails]
        if convolution.bias is not None:
            outputs += convolution.bias
        return outputs.to(inputs.dtype)

    def scan(self, layer: nn.Module, terms: Terms, rule: Rule) -> Tensor:
        """The outputs, in the shape of the values."""
        matrices, outputs = self.states[layer].matrices, terms.value.new_zeros(terms.value.shape)
        longest = _LONGEST_KERNEL_LOOP if self.has_kernel else _LONGEST_LOOP
        if self.has_kernel:
            from backends.pytorch.recurrence_kernels import launch

            runs = self.firsts, self.counts, self.slots
            launch(terms, matrices, outputs, runs, longest, is_delta=rule.is_delta)
        for first, count, slot in self.runs:
            if count > longest:
                own = Terms(*(each[first : first + count] for each in terms))
                outputs[first : first + count], matrices[slot] = rule.in_blocks(own, matrices[slot])
            elif not self.has_kernel:
                for at in range(first, first + count):
                    own = Terms(*(each[at].float() for each in terms))
                    outputs[at] = _advance(matrices[slot], own, is_delta=rule.is_delta)
        return outputs

    @cached_property
    def _run_of_token(self) -> Tensor:
        tokens = torch.arange(len(self.offsets), device=self.offsets.device)
        return torch.searchsorted(self.firsts, tokens - self.offsets)

    def _places_for(self, kept: int) -> tuple[Tensor, Tensor]:
        """In the pass's inputs followed by each run's `kept` earlier ones.

        They are the inputs before each token, [kept, tokens], and each run's last, [runs, kept].
        """

        def place(runs: Tensor, offsets: Tensor) -> Tensor:
            earlier = len(self.offsets) + (runs + 1) * kept
            return torch.where(offsets < 0, earlier, self.firsts[runs]) + offsets

        if kept not in self._places:
            back = torch.arange(-kept, 0, device=self.offsets.device)
            runs = torch.arange(len(self.firsts), device=back.device)
            self._places[kept] = (
                place(self._run_of_token, self.offsets + back[:, None]),
                place(runs[:, None], self.counts[:, None] + back),
            )
        return self._places[kept]


def _advance(matrices: Tensor, token: Terms, *, is_delta: bool) -> Tensor:
    """By one token, in place."""
    sharing = len(matrices) // len(token.key)
    query, key = (each.repeat_interleave(sharing, 0)[:, None] for each in (token.query, token.key))
    matrices *= token.decay.exp()[:, None, None]
    value = token.value[:, None] - key @ matrices if is_delta else token.value[:, None]
    matrices.addcmul_(key.mT, value * token.strength[:, None, None])
    return (query @ matrices)[:, 0]

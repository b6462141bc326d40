"""The Encoder over our own kernels. Texts lie end to end, with no padding or work across them."""

import ctypes
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from backends.engine.sampler import Floats
from backends.errors import BackendError
from backends.llamacpp.encoders import stages
from backends.llamacpp.encoders.stages import ACTIVATE, ADD, WRITE, aligned, kernel
from backends.llamacpp.encoders.weights import BATCH_INPUTS, BATCH_TOKENS, Weights
from backends.llamacpp.library import kernels, lib
from backends.spec import ModelSpec
from backends.system.hardware import usable_cores


class PackedEncoder:
    batch_inputs = BATCH_INPUTS

    def __init__(
        self, weights: Weights, spec: ModelSpec, context: int, pooling: str, instructions: str = ""
    ) -> None:
        self.batch_tokens = spec.batch_tokens or BATCH_TOKENS
        self.instructions = instructions or kernels.usable[-1]
        self._weights, self._pooling, sizes = weights, pooling, weights.sizes
        self._threads = self._most_threads = spec.threads or usable_cores()
        room, widest = max(context, self.batch_tokens), max(3 * sizes.width, sizes.hidden)
        self._states, self._mixed = aligned((2, room, sizes.width), np.float32)
        self._wide = aligned((room, widest), np.float32)
        self._ids, self._positions, self._starts = aligned((3, room + 1), np.int32)
        step = kernel("scratch_bytes", self.instructions, ctypes.c_size_t, ctypes.c_int)(widest)
        scratch = aligned((self._threads, step), np.uint8)
        self._batch = stages.Batch(self._ids, self._positions, self._starts, scratch, step)
        self._chain = stages.Chain(list(self._stages()), self.instructions)
        if pooling == "rank":
            self._pooler, self._classifier = self._read("cls"), self._read("cls.output")

    def use_threads(self, count: int) -> None:
        self._threads = min(count, self._most_threads)

    def encode(self, inputs: Sequence[Sequence[int]]) -> Floats:
        lengths = list(map(len, inputs))
        starts = np.cumsum([0, *lengths])
        ids = np.fromiter(chain.from_iterable(inputs), np.int64)
        self._check(ids, lengths)
        self._ids[: len(ids)], self._starts[: len(starts)] = ids, starts
        self._positions[: len(ids)] = np.arange(len(ids)) - np.repeat(starts[:-1], lengths)
        self._batch.tokens, self._batch.texts = len(ids), len(inputs)
        self._chain.run(self._threads)
        return self._pool(starts)

    def _check(self, ids: Any, lengths: list[int]) -> None:
        """The kernels trust their input."""
        if not 0 < min(lengths) <= max(lengths) <= len(self._weights.positions):
            raise BackendError("an input is empty, or longer than the model's positions")
        if len(ids) > len(self._states):
            raise BackendError(f"a pass can hold {len(self._states)} tokens, and not {len(ids)}")
        if not 0 <= ids.min() <= ids.max() < len(self._weights.words):
            raise BackendError("an input has a token that is not in the vocabulary")

    def _pool(self, starts: Any) -> Floats:
        if self._pooling == "mean":
            return np.stack([self._states[start:end].mean(0) for start, end in pairwise(starts)])
        vectors: Floats = self._states[starts[1:] - 1 if self._pooling == "last" else starts[:-1]]
        if self._pooling == "rank":
            return _dense(np.tanh(_dense(vectors, *self._pooler)), *self._classifier)
        return vectors

    def _stages(self) -> Iterator[Any]:
        model, sizes, batch = self._weights, self._weights.sizes, self._batch
        states, mixed, wide = self._states, self._mixed, self._wide
        biases = model.distance_biases
        heads = sizes.heads, sizes.width // sizes.heads, len(model.positions)
        kind = getattr(lib, f"GGML_TYPE_{model.word_type}")
        yield stages.Lookup(batch, model.words, model.positions, states, sizes.width, kind)
        yield self._norm("token_embd_norm")
        for layer in (f"blk.{number}" for number in range(sizes.layers)):
            yield self._linear(states, wide, WRITE, *(f"{layer}.attn_{each}" for each in "qkv"))
            yield stages.Attention(batch, wide, mixed, biases, *heads)
            yield self._linear(mixed, states, ADD, f"{layer}.attn_output")
            yield self._norm(f"{layer}.attn_output_norm")
            yield self._linear(states, wide, ACTIVATE, f"{layer}.ffn_up")
            yield self._linear(wide, states, ADD, f"{layer}.ffn_down")
            yield self._norm(f"{layer}.layer_output_norm")

    def _read(self, module: str) -> tuple[Floats, Floats]:
        return self._weights.read(f"{module}.weight"), self._weights.read(f"{module}.bias")

    def _norm(self, module: str) -> stages.Norm:
        settings = self._weights.sizes.width, self._weights.epsilon
        return stages.Norm(self._batch, self._states, *self._read(module), *settings)

    def _linear(self, source: Floats, target: Floats, ending: int, *modules: str) -> stages.Linear:
        rows, bias = map(np.concatenate, zip(*map(self._read, modules), strict=True))
        # See `kernels/encoder_bytes.h`.
        takes_bytes = self.instructions != "avx2" and rows.shape[1] % 128 == 0
        bits = self._weights.bits if takes_bytes else 16
        units, excess = aligned((2, len(rows)), np.float32)
        arrays = source, target, aligned(rows.shape, f"int{bits}"), units, excess, bias
        stage = stages.Linear(self._batch, *arrays, *rows.shape[::-1], ending, bits)
        pack = kernel("pack", self.instructions, None, ctypes.c_void_p, ctypes.c_void_p)
        pack(ctypes.addressof(stage), rows.ctypes.data)
        return stage


def _dense(vectors: Floats, weights: Floats, bias: Floats) -> Floats:
    # `@` would wake BLAS's threads, which then spin on the cores of the next pass.
    result: Floats = np.einsum("ti,oi->to", vectors, np.atleast_2d(weights)) + bias
    return result

"""Turns a transformers model into a Runtime, and proves at load that it gives the same logits."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backends.engine.runtime import Chunk
from backends.planning import positions
from backends.pytorch.attention import Layer
from backends.pytorch.devices import is_out_of_memory
from backends.pytorch.experts import group_experts
from backends.pytorch.fusion import fuse_layers
from backends.pytorch.linear import reroute_linears
from backends.pytorch.recurrence import shortest_in_blocks
from backends.pytorch.runtime import Limits, Path, TorchRuntime
from backends.pytorch.screening import UnservableError as UnservableError
from backends.pytorch.screening import check_config as check_config
from backends.pytorch.screening import take_over
from backends.system.logs import one_line

log = logging.getLogger(__name__)

_PROBE_TOKENS = 5
# Long enough to cross several blocks of the kernels.
_CHECK_TOKENS = 200


def context_limits(config: Any) -> tuple[int, int | None]:
    """The most tokens that the model can take, and fewer that it is exact for, if any."""
    return positions.context_limits(config.get_text_config().to_dict())


def unannounced_window(config: Any, layers: Sequence[Layer]) -> int | None:
    """A window that the model applies only through the masks that we do not take from it."""
    config = config.get_text_config()
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    announced = any(layer.window for layer in layers)
    return getattr(config, "sliding_window", None) if slides and not announced else None


@torch.inference_mode()
def prepare(model: Any, context: int, *, fuse: bool = True) -> list[Layer]:
    """`model` has eager attention, and leaves with ours."""
    _freeze_rope(model, context)
    # Nothing is padded, and a model that looks for padding waits for the device to do so.
    # Gemma 4's wrapper needs the id for another purpose.
    if model.config.model_type != "gemma4":
        model.config.get_text_config().pad_token_id = None
    tokens = _probe_tokens(model, _PROBE_TOKENS)
    expected = model(input_ids=torch.tensor(tokens, device=model.device), use_cache=False).logits
    try:
        layers = take_over(model)
        group_experts(model)
        if fuse:
            fuse_layers(model)
            reroute_linears(model)
        # A token at a time, with two sequences side by side: a layer that carries anything
        # from token to token outside our cache then goes wrong on every row.
        runtime = TorchRuntime(model, layers, Limits(_PROBE_TOKENS, 2 * _PROBE_TOKENS, 2, 2))
        steps = [
            runtime.forward([Chunk(slot, at, tokens[slot][at : at + 1], 1) for slot in range(2)])
            for at in range(_PROBE_TOKENS)
        ]
    except Exception as error:  # Architectures fail in every way when their attention is replaced.
        if is_out_of_memory(error):
            raise
        raise UnservableError(one_line(error)) from error
    if not _agree(torch.stack(steps, 1), expected, model.dtype):
        raise UnservableError("its logits change when its attention is replaced")
    return layers


def _freeze_rope(model: Any, context: int) -> None:
    """These kinds pick frequencies by the longest sequence in a batch, coupling its requests."""
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if isinstance(kind, dict) and {"dynamic", "longrope"} & set(kind.values()):
            raise UnservableError("its RoPE depends on the batch")
        if kind in ("dynamic", "longrope"):
            last = torch.tensor([[context - 1]], device=model.device)
            module(last.to(model.dtype), last)
            module.rope_type = "default"


def check_lengths(runtime: TorchRuntime, context: int) -> list[int]:
    """For `choose_path`. A recurrent layer reads long chunks in another way, so it gets two."""
    lengths = [min(_CHECK_TOKENS, context // 2)]
    if not runtime.rewinds and context > shortest_in_blocks():
        # `_exercise` cuts a text into halves less two tokens, and its forks take a few cells.
        lengths.append(min(2 * (shortest_in_blocks() + 2), context - 8))
    return lengths


@torch.inference_mode()
def choose_path(runtime: TorchRuntime, model: Any, *lengths: int, graphs: bool = True) -> Path:
    """The fastest way to run attention that works here and agrees with SDPA."""
    probes = [_probe_tokens(model, length) for length in lengths]
    cases = [(tokens, _exercise(runtime, tokens)) for tokens in probes]
    paths: tuple[Path, ...] = ("graphs", "triton") if graphs else ("triton",)
    for path in paths:
        try:
            runtime.use(path)
            if all(_agree(_exercise(runtime, each), logits, model.dtype) for each, logits in cases):
                return path
            cause = "its logits differ from SDPA's"
        except Exception as error:  # Triton may be absent, or fail to compile for this GPU.
            cause = one_line(repr(error))[:300]
        log.warning("not using the %s fast path: %s", path, cause)
    runtime.use("sdpa")
    return "sdpa"


def _exercise(runtime: TorchRuntime, tokens: list[list[int]]) -> Tensor:
    """Prefill, a fork, prefill after a prefix beside a decode, then padded and lone decodes."""
    own, other = tokens
    half = len(own) // 2
    try:
        rows = []
        # A recurrent state can be forked only at its end.
        for slot, start in ((2, 0), (1, half - 2)):
            rows.append(runtime.forward([Chunk(0, start, own[start : half - slot], 1)]).clone())
            runtime.fork(0, slot, half - slot)
        mixed = [Chunk(0, half - 1, own[half - 1 : -3], 2), Chunk(1, half - 1, other[:1], 1)]
        rows.append(runtime.forward(mixed).clone())
        # Two lone rows, since `_agree` excuses one.
        for step, count in enumerate((3, 1, 1)):
            starts = (len(own) - 3, half, half - 2)[: min(count, runtime.max_running)]
            chunks = [Chunk(s, at + step, [other[s + step]], 1) for s, at in enumerate(starts)]
            rows.append(runtime.forward(chunks).clone())
        return torch.cat(rows)
    finally:
        for slot in range(3):
            runtime.truncate(slot, 0)


def _probe_tokens(model: Any, length: int) -> list[list[int]]:
    size = model.get_input_embeddings().num_embeddings
    tokens: list[list[int]] = (
        np.random.default_rng(0).integers(size // 8, size // 2, (2, length)).tolist()
    )
    return tokens


def _agree(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Rounding may send one token to another expert, so the worst row is excused."""
    tolerance = 1e-3 if dtype == torch.float32 else 0.2
    actual, expected = actual.float().flatten(0, -2), expected.float().flatten(0, -2)
    errors = (actual - expected).std(-1) / expected.std(-1)
    return bool(errors.isfinite().all() and errors.topk(2).values[1] < tolerance)

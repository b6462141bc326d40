"""Mixtures of experts as two grouped products, so that the host never learns who was chosen."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

# From rows sorted by expert, [experts, inputs, outputs] and where each expert's rows end.
Product = Callable[[Tensor, Tensor, Tensor], Tensor]


def group_experts(model: Any, *, use_kernels: bool = False) -> None:
    product = _on_device if use_kernels else _in_turn
    for module in _experts(model):
        vars(module)["forward"] = partial(grouped_forward, module, product=product)


def _experts(model: Any) -> Iterator[Any]:
    """Those in transformers' common layout, whole, and with weights that we know how to use."""
    for module in model.modules():
        if hasattr(module, "is_transposed") and hasattr(module, "down_proj"):
            matrix = module.down_proj
            is_plain = type(matrix) is torch.nn.Parameter and matrix.dtype == model.dtype
            has_more = getattr(module, "has_post_expert_norm", False)
            if (is_plain or hasattr(matrix, "grouped")) and not has_more:
                yield module


def _in_turn(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    outputs, start = rows.new_empty((len(rows), matrices.shape[2])), 0
    for expert, end in enumerate(ends.tolist()):
        if end > start:
            torch.mm(rows[start:end], matrices[expert], out=outputs[start:end])
        start = end
    return outputs


def _on_device(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """For other types and on other GPUs, torch's grouped product reads `ends` on the host."""
    is_hopper = rows.is_cuda and torch.cuda.get_device_capability(rows.device)[0] == 9
    if is_hopper and rows.dtype == torch.bfloat16:
        return torch._grouped_mm(rows, matrices, ends)
    from backends.pytorch.expert_kernels import launch

    return launch(rows, matrices, ends)


def grouped_forward(
    module: Any, hidden: Tensor, chosen: Tensor, weights: Tensor, product: Product = _in_turn
) -> Tensor:
    """`chosen` and `weights` are the router's, [tokens, experts for each token]."""
    experts, order = chosen.flatten().sort()
    every = torch.arange(module.down_proj.shape[0], device=hidden.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)

    def project(name: str, rows: Tensor) -> Tensor:
        matrices = getattr(module, name)
        if isinstance(matrices, Tensor):
            outputs = product(rows, matrices if module.is_transposed else matrices.mT, ends)
        else:
            outputs = matrices.grouped(rows, experts)
        return (
            outputs.add_(getattr(module, f"{name}_bias")[experts]) if module.has_bias else outputs
        )

    rows = hidden[order // chosen.shape[1]]
    if module.has_gate:
        rows = module._apply_gate(project("gate_up_proj", rows))
    else:
        rows = module.act_fn(project("up_proj", rows))
    rows = project("down_proj", rows)
    # Adding rows into place would be done in no fixed order, and so round differently each time.
    unsorted = torch.empty_like(rows).index_copy_(0, order, rows).view(*chosen.shape, -1)
    return (unsorted * weights[..., None]).sum(1).to(hidden.dtype)

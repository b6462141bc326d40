"""From each library's layout on disk to a Matrix. No weight changes its value on the way."""

import json
import math

import torch
from torch import Tensor

from backends.errors import LoadError
from backends.pytorch.quantized.matrix import Kind, Matrix, pack_nibbles, unpack_nibbles
from backends.pytorch.quantized.schemes import Scheme

Parts = dict[str, Tensor]
# Where AWQ puts each of eight neighbouring outputs in their 32 bits.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_BYTE_KINDS: dict[torch.dtype, Kind] = {torch.float8_e4m3fn: "fp8", torch.int8: "int8"}


def read_matrix(parts: Parts, scheme: Scheme) -> Matrix:
    """`parts` has the tensors by the roles that `quantized_weights` gives them."""
    if parts.keys() & {"global_scale", "scale_2"}:
        raise LoadError("it is in NVFP4, which the torch backend does not read")
    if "qweight" in parts:
        return _awq(parts) if scheme.method == "awq" else _gptq(parts, scheme.zero_offset)
    if "absmax" in parts:
        return _bitsandbytes(parts)
    if "blocks" in parts:
        return Matrix("mxfp4", parts["blocks"].flatten(-2), parts["scales"], 32)
    if "packed" in parts and parts["packed"].dtype == torch.uint8:
        return Matrix("mxfp4", parts["packed"], parts["scale"], 32)
    if "packed" in parts:
        return _compressed_tensors(parts)
    if "SCB" in parts:
        if "format" in parts and parts["format"].item():
            raise LoadError("it is in a layout that bitsandbytes has dropped")
        return _bytes(parts["weight"], parts["SCB"].float() / 127, None, scheme)
    # Despite its name, `scale_inv` multiplies too.
    scales = parts["scale_inv" if "scale_inv" in parts else "scale"]
    return _bytes(parts["weight"], scales, parts.get("zero_point"), scheme)


def _bytes(codes: Tensor, scales: Tensor, zeros: Tensor | None, scheme: Scheme) -> Matrix:
    """With a scale for the whole tensor, for each row, for groups of a row, or for blocks."""
    if codes.dtype not in _BYTE_KINDS:
        raise LoadError(f"it is in {codes.dtype}, which the torch backend does not read")
    if scales.dtype == torch.uint8:
        scales = torch.exp2(scales.float() - 127)
    *stacked, outputs, inputs = codes.shape
    rows, groups = scales.shape[-2:] if scales.ndim == codes.ndim else (-1, 1)
    scales = scales.float().reshape(*stacked, rows, groups)
    height, width = outputs // scales.shape[-2], inputs // groups
    if scheme.block and scales.shape[-2] == -(-outputs // scheme.block[0]):
        height, width = scheme.block[0], scheme.block[1] if groups > 1 else inputs

    def for_each_row(values: Tensor) -> Tensor:
        rows = values.reshape(scales.shape).repeat_interleave(height, -2)
        return rows[..., :outputs, :].contiguous()

    kind = _BYTE_KINDS[codes.dtype]
    # Symmetric layers of older checkpoints have zeros too, which are all 0.
    zeros = for_each_row(zeros.to(torch.int8)) if zeros is not None and kind == "int8" else None
    rounds_inputs = scheme.rounds_inputs and kind == "fp8" and groups == 1
    codes = codes.contiguous()
    return Matrix(kind, codes, for_each_row(scales), width, zeros, rounds_inputs=rounds_inputs)


def _awq(parts: Parts) -> Matrix:
    """[inputs, outputs / 8] in int32, with zeros and scales for [groups, outputs]."""

    def by_output(words: Tensor) -> Tensor:
        return torch.unflatten(_fields(words, 4), -1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T

    return _integers(by_output(parts["qweight"]), 4, parts["scales"].T, by_output(parts["qzeros"]))


def _gptq(parts: Parts, zero_offset: int) -> Matrix:
    """[inputs * bits / 32, outputs] in int32. Zeros are packed the other way, along the outputs."""
    scales = parts["scales"].T
    bits = parts["qzeros"][0].nbytes * 8 // len(scales)
    zeros = (_fields(parts["qzeros"], bits).T + zero_offset) & (2**bits - 1)
    return _integers(_fields(parts["qweight"].T, bits), bits, scales, zeros, parts.get("g_idx"))


def _compressed_tensors(parts: Parts) -> Matrix:
    """[outputs, inputs * bits / 32] in int32. Zeros are packed along the outputs."""
    outputs, inputs = parts["shape"].tolist()
    bits = parts["packed"].shape[1] * 32 // inputs
    codes, scales = _fields(parts["packed"], bits)[:, :inputs], parts["scale"]
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1).expand(outputs, 1)
    zeros = parts.get("zero_point")
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _fields(zeros.T, bits).T[:outputs]
    elif zeros is not None:
        zeros = (zeros.int() + 2 ** (bits - 1)).expand_as(scales)
    return _integers(codes, bits, scales, zeros, parts.get("g_idx"))


def _fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned numbers in each row of words, lowest bits first."""
    if bits not in (4, 8):
        raise LoadError(f"it has {bits} bits, and the torch backend reads only 4 and 8")
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    return unpack_nibbles(octets) if bits == 4 else octets


def _integers(
    codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, groups: Tensor | None = None
) -> Matrix:
    """Codes and zeros are unsigned. `groups` has each input's group."""
    inputs, order = codes.shape[1], None
    size, rest = divmod(inputs, scales.shape[1])
    if groups is not None and bool((groups >= 0).all()):
        size = int((groups == 0).sum())
        in_order = torch.arange(inputs, device=groups.device) // size
        if not torch.equal(groups.long(), in_order):
            order = groups.argsort(stable=True).int()
            if not torch.equal(groups[order].long(), in_order):
                raise LoadError("its groups differ in size")
            codes = codes[:, order]
    elif rest:
        raise LoadError(f"its {scales.shape[1]} groups do not divide its {inputs} inputs")
    if bits == 8:
        codes = (codes.short() - 128).to(torch.int8).contiguous()
        zeros = None if zeros is None else zeros.short() - 128
    zeros = None if zeros is None else zeros.to(torch.int8).contiguous()
    kind: Kind = "int4" if bits == 4 else "int8"
    codes = pack_nibbles(codes) if bits == 4 else codes
    return Matrix(kind, codes, scales.contiguous(), size, zeros, order=order)


def _bitsandbytes(parts: Parts) -> Matrix:
    """One long run of codes, the first of a byte in its high half, in blocks that span rows."""
    state = json.loads(bytes(parts["quant_state"].tolist()))
    (outputs, inputs), block, scales = state["shape"], state["blocksize"], parts["absmax"]
    if "nested_absmax" in parts:
        outer = parts["nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(scales)]
        scales = parts["nested_quant_map"][scales.int()] * outer + state["nested_offset"]
    group = math.gcd(inputs, block)
    scales = scales.float().repeat_interleave(block // group)[: outputs * inputs // group]
    octets = parts["weight"].flatten().view(torch.uint8).view(outputs, inputs // 2)
    codes, table = octets >> 4 | octets << 4, parts["quant_map"].float()
    return Matrix("table4", codes, scales.view(outputs, -1), group, table=table)

"""Which of a checkpoint's tensors make up one quantised weight, and the memory that it takes."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from backends.pytorch.quantized.schemes import Scheme, group_at_load, is_rounded_at_load

# These lie beside the place of a `weight`. The others add to their weight's name.
_BESIDE = re.compile(r"(.+)\.(qweight|qzeros|scales|g_idx|SCB)")
_ADDED = re.compile(
    r"(.+(?:weight|_proj))[._]"
    r"(packed|blocks|scale|scale_inv|scales|zero_point|shape|g_idx|format|global_scale|scale_2"
    r"|(?:nested_)?(?:absmax|quant_map)|quant_state)(?:\.bitsandbytes__\w+)?"
)
_SCALES = {"scale", "scale_inv", "scales", "SCB", "absmax"}
CODES = ("qweight", "packed", "blocks", "weight")


def quantized_weights(names: Collection[str]) -> dict[str, dict[str, str]]:
    """For the name that each would have if it were dense: its tensors' names, by their role."""
    found: dict[str, dict[str, str]] = {}
    for name in names:
        if match := _BESIDE.fullmatch(name):
            found.setdefault(f"{match[1]}.weight", {})[match[2]] = name
        elif match := _ADDED.fullmatch(name):
            found.setdefault(match[1], {})[match[2]] = name
    for name, parts in found.items():
        if name in names:
            parts["weight"] = name
    return {
        name: parts
        for name, parts in found.items()
        if parts.keys() & set(CODES) and parts.keys() & _SCALES
    }


def measure(
    headers: Mapping[str, Any], width: float, scheme: Scheme | None, rounding: str | None
) -> tuple[int, int]:
    """The parameters of the tensors with those safetensors headers, and their bytes in memory."""
    weights = quantized_weights(headers) if scheme else {}
    taken = {name for parts in weights.values() for name in parts.values()}
    sizes = [
        _dense_size(name, header["shape"], width, rounding)
        for name, header in headers.items()
        if name not in taken
    ]
    for parts in weights.values():
        assert scheme
        sizes.append(_stored_size({role: headers[name] for role, name in parts.items()}, scheme))
    return sum(count for count, _ in sizes), sum(size for _, size in sizes)


def _dense_size(name: str, shape: list[int], width: float, rounding: str | None) -> tuple[int, int]:
    count = math.prod(shape)
    if not (rounding and is_rounded_at_load(name, shape)):
        return count, int(count * width)
    groups = count // group_at_load(rounding, shape[-1])
    return count, count // 2 + 3 * groups if rounding == "int4" else count + 4 * groups


def _stored_size(parts: dict[str, Any], scheme: Scheme) -> tuple[int, int]:
    sizes = {role: end - at for role, each in parts.items() for at, end in [each["data_offsets"]]}
    role = next(role for role in CODES if role in parts)
    held = codes = sizes[role]
    is_packed = role != "weight" or "absmax" in parts
    # Zeros are unpacked, and scales are spelt out for each row.
    held += (sizes.get("qzeros", 0) + sizes.get("zero_point", 0)) * max(1, 8 // scheme.bits)
    held += sizes.get("g_idx", 0) * scheme.reorders
    if "absmax" in parts:
        held += 4 * math.prod(parts["absmax"]["shape"])
    elif is_packed:
        held += sizes.get("scales", 0) + sizes.get("scale", 0)
    else:
        shape = next(parts[each]["shape"] for each in parts.keys() & _SCALES)
        held += 4 * math.prod(parts[role]["shape"][:-1]) * (shape[-1] if len(shape) > 1 else 1)
    return codes * 8 // scheme.bits if is_packed else codes, held

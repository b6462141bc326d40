"""What a checkpoint's config says of its quantisation. Like the planner, it needs no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from backends.errors import LoadError

_CT_FORMATS = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized"),
    *("mxfp4-pack-quantized", "mixed-precision"),
)
# Routers, gates, tables and convolutions are small or touchy, and towers are seldom run.
_KEPT_AT_FULL_WIDTH = re.compile(
    r"(^|[._])(gate\.weight|router|embed|conv\.weight|conv1d|vision|visual|audio|mtp|proj_[ab]\.)"
)


@dataclass(frozen=True)
class Scheme:
    method: str
    # What `/v1/models` calls it.
    label: str
    bits: int
    # The outputs and inputs that share a scale, where they come in blocks.
    block: Sequence[int] | None = None
    rounds_inputs: bool = False
    # GPTQ's first format stores each zero less one.
    zero_offset: int = 0
    # Whether a group's inputs are scattered.
    reorders: bool = False


def settings_of(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config") or {}
    settings = config.get("quantization_config") or text.get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise LoadError("`quantization_config` in its config.json is not an object")
    return settings


def scheme_of(settings: dict[str, Any]) -> Scheme | None:
    """None for a method that is not ours to read. Raises for a variant that we cannot read."""
    method = str(settings.get("quant_method")).lower()
    if settings.get("load_in_4bit"):
        kind = str(settings.get("bnb_4bit_quant_type", "fp4"))
        return Scheme("bitsandbytes", f"BNB-{kind.upper()}", 4)
    if settings.get("load_in_8bit"):
        return Scheme("bitsandbytes", "BNB-INT8", 8)
    if method in ("fp8", "fbgemm_fp8"):
        _require(method, "fmt", settings.get("fmt", "e4m3"), ["e4m3"])
        return Scheme(method, "FP8", 8, settings.get("weight_block_size"), rounds_inputs=True)
    if method == "mxfp4":
        return Scheme(method, "MXFP4", 4)
    if method in ("awq", "gptq"):
        return _awq_or_gptq(method, settings)
    return _compressed_tensors(settings) if method == "compressed-tensors" else None


def label_of(scheme: Scheme | None, rounding: str | None) -> str:
    """`rounding` is the `quantize` setting. Empty for a dense model."""
    return scheme.label if scheme else (rounding or "").upper()


def _awq_or_gptq(method: str, settings: dict[str, Any]) -> Scheme:
    formats = ["gemm"] if method == "awq" else ["gptq", "gptq_v2"]
    named = settings.get("version") if method == "awq" else settings.get("checkpoint_format")
    layout = str(named or settings.get("format") or formats[0]).lower()
    _require(method, "format", "marlin" if settings.get("is_marlin_format") else layout, formats)
    _require(method, "bits", bits := settings.get("bits", 4), [4] if method == "awq" else [4, 8])
    label, reorders = f"{method.upper()}-INT{bits}", bool(settings.get("desc_act"))
    return Scheme(method, label, bits, zero_offset=int(layout == "gptq"), reorders=reorders)


def _compressed_tensors(settings: dict[str, Any]) -> Scheme:
    method = "compressed-tensors"
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    _require(method, "sparsity", sparsity, ["dense"])
    if (settings.get("transform_config") or {}).get("config_groups"):
        raise LoadError(f"the torch backend does not read {method} with a `transform_config`")
    groups = [each for each in (settings.get("config_groups") or {}).values() if each]
    groups = [each for each in groups if isinstance(each, dict) and each.get("weights")]
    if not groups:
        return Scheme(method, "", 16)
    for group in groups:
        _require(method, "format", group.get("format") or settings.get("format"), _CT_FORMATS)
        _require(method, "bits", group["weights"].get("num_bits"), [4, 8])
    weights = [group["weights"] for group in groups]
    names = {("int", 4): "INT4", ("int", 8): "INT8", ("float", 8): "FP8", ("float", 4): "MXFP4"}
    labels = {names.get((each.get("type", "int"), each["num_bits"]), "?") for each in weights}
    blocks = [each["block_structure"] for each in weights if each.get("block_structure")]
    return Scheme(
        method,
        "+".join(sorted(labels)),
        min(each["num_bits"] for each in weights),
        blocks[0] if blocks else None,
        rounds_inputs=all(group.get("input_activations") for group in groups),
        reorders=any(each.get("actorder") in ("group", True) for each in weights),
    )


def _require(method: str, what: str, value: object, known: Sequence[object]) -> None:
    if value not in known:
        raise LoadError(
            f"it is quantised by {method} with {what} {value}, and the torch backend reads only "
            f"{', '.join(map(str, known))}"
        )


def is_rounded_at_load(name: str, shape: Sequence[int]) -> bool:
    """Whether `quantize` applies to a weight: it is a large matrix in one of the layers."""
    is_matrix = len(shape) == 2 or (len(shape) == 3 and ".experts." in name)
    if not is_matrix or name.endswith("bias") or _KEPT_AT_FULL_WIDTH.search(name):
        return False
    return bool(re.search(r"\.\d+\.", name)) and all(size % 32 == 0 for size in shape[-2:])


def group_at_load(kind: str, inputs: int) -> int:
    if kind != "int4":
        return inputs
    return 64 if inputs % 64 == 0 else 32

"""Loads a checkpoint with transformers, and nothing that could run code unless it is allowed."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.distributed.configuration_utils import DistributedConfig
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from backends.errors import LoadError
from backends.pytorch.quantized.loading import Loading
from backends.pytorch.quantized.schemes import Scheme, label_of, scheme_of, settings_of
from backends.system.extras import INSTALL_COMMAND, missing
from backends.system.files import read_json
from backends.system.logs import one_line

if TYPE_CHECKING:
    from backends.spec import ModelSpec


def load_config(spec: "ModelSpec", folder: Path) -> Any:
    raw = read_json(folder / "config.json")
    is_known = raw.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in raw and not is_known and not spec.trust_remote_code:
        raise LoadError(
            "it needs code from its own repo; if you trust that, set `trust_remote_code`"
        )
    try:
        return transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=spec.trust_remote_code
        )
    except (ValueError, OSError) as error:
        raise LoadError(one_line(error)) from error


def load_weights(
    spec: "ModelSpec",
    folder: Path,
    kind: Any,
    device: torch.device,
    dtype: torch.dtype,
    attention: str | None = None,
) -> Any:
    # Its report of missing weights is a table of many lines; ours is below.
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    # Straight to the device, so that a large model need not fit in main memory too.
    place: dict[str, Any] = {"device_map": None if device.type == "cpu" else device}
    if spec.tensor_parallel > 1:
        place = {"distributed_config": DistributedConfig(tp_size=spec.tensor_parallel)}
    options = {"dtype": dtype, "attn_implementation": attention, "output_loading_info": True}
    options["ignore_mismatched_sizes"] = True
    try:
        model, report = _from_pretrained(spec, folder, kind, device, options | place)
    except SafetensorError as error:
        raise LoadError(f"the weights in {folder} are truncated or damaged ({error})") from error
    except (ValueError, OSError, ImportError) as error:
        raise LoadError(one_line(error)[:400]) from error
    # transformers would fill these with random numbers. An embedder never uses its pooler.
    if absent := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise LoadError(f"the weights in {folder} lack {absent[0]} ({len(absent)} tensors in all)")
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise LoadError(f"{name} is {list(stored)}, and its config says {list(wanted)}")
    return model.eval().requires_grad_(False)


def _from_pretrained(
    spec: "ModelSpec", folder: Path, kind: Any, device: torch.device, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    config, trust = load_config(spec, folder), {"trust_remote_code": spec.trust_remote_code}
    settings = settings_of(read_json(folder / "config.json"))
    scheme, rounding = check_quantization(spec, settings), spec.parsed_source.quant
    stored = open_tensors(folder)
    if (scheme or rounding) and not stored:
        raise LoadError("quantised weights need a model.safetensors, and it has none")
    if not stored or (settings and not scheme):
        # Pickles, and what transformers reads with another library's help.
        use_safetensors = None if spec.allow_pickle else True
        loaded: tuple[Any, dict[str, Any]] = kind.from_pretrained(
            folder, use_safetensors=use_safetensors, **trust, **options
        )
        return loaded
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    with torch.device("meta"):
        skeleton = kind.from_config(config, dtype=options["dtype"], **trust)
    loading = Loading(skeleton, stored, scheme, rounding, device)
    # Handed tensors in place of a folder, transformers reads each from us when it needs it.
    model, report = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=loading.state,
        quantization_config=loading.wanted,
        **options,
    )
    loading.finish(model)
    return model, report


def open_tensors(folder: Path) -> dict[str, Any]:
    """Each is read when it is indexed. A mapped file would stay while any one tensor used it."""
    files = ["model.safetensors"] if (folder / "model.safetensors").exists() else []
    if not files and (index := folder / "model.safetensors.index.json").exists():
        files = sorted(set(read_json(index).get("weight_map", {}).values()))
    opened: list[Any] = [safe_open(folder / file, "pt", backend="pread") for file in files]
    return {name: file.get_slice(name) for file in opened for name in file.keys()}  # noqa: SIM118


def check_quantization(spec: "ModelSpec", settings: dict[str, Any]) -> Scheme | None:
    """By the config alone. None if it is not quantised, or if transformers is to read it."""
    scheme, rounding = scheme_of(settings), spec.parsed_source.quant
    method = settings.get("quant_method", "an unnamed method")
    if settings and rounding:
        raise LoadError(f"it is quantised already, by {method}; leave `quantize` out")
    if (label := label_of(scheme, rounding)) and spec.tensor_parallel > 1:
        raise LoadError(f"`tensor_parallel` does not take {label} weights; use `replicas`")
    if rounding and missing("compressed_tensors"):
        raise LoadError(f"`quantize` needs compressed-tensors; {INSTALL_COMMAND}")
    if settings and not scheme:
        # Left to itself, transformers would load the codes as numbers, and drop their scales.
        if method not in AUTO_QUANTIZER_MAPPING:
            raise LoadError(f"it is quantised by {method}, which the torch backend does not read")
        try:
            quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
            quantizer.validate_environment(device_map=None, weights_only=True)
        except (ImportError, ValueError, RuntimeError) as error:
            raise LoadError(f"it is quantised by {method}: {one_line(error)[:400]}") from error
    return scheme

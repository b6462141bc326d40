"""Reads a PEFT LoRA folder, and refuses whatever would not give peft's own result."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (it lets safetensors give numpy a bfloat16 tensor)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from backends.artifacts.adapters import PEFT_CONFIG, PEFT_WEIGHTS
from backends.errors import LoadError
from backends.system.files import read_json

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_UNSERVED = ("alora_invocation_tokens", "layer_replication", "use_qalora", "target_parameters")
# These take their first weights out of the base model, which then is no longer the same.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "lora_ga")

# For a module's name, its (outputs, inputs), or None if there is no such projection.
Shapes = Callable[[str], tuple[int, ...] | None]


class Factors(NamedTuple):
    """A projection gains `up @ down`. All scaling is already in `up`."""

    down: NDArray[np.float32]
    up: NDArray[np.float32]


def read_peft(folder: Path, shapes: Shapes, scale: float) -> dict[str, Factors]:
    config = read_json(folder / PEFT_CONFIG)
    _check_config(config)
    modules: dict[str, dict[str, tuple[str, NDArray[np.float32]]]] = {}
    try:
        with safe_open(folder / PEFT_WEIGHTS, "numpy") as file:
            # peft saves a copy of an output layer that it has adapted.
            for key in (key for key in file.keys() if ".base_layer." not in key):  # noqa: SIM118
                if not (parts := _FACTOR.fullmatch(key)):
                    raise LoadError(f"the tensor {key} is not plain LoRA on a projection")
                values = np.asarray(file.get_tensor(key), np.float32)
                modules.setdefault(parts[1], {})[parts[2]] = key, values
    except SafetensorError as error:
        raise LoadError(f"{PEFT_WEIGHTS} is truncated or damaged ({error})") from error
    if not modules:
        raise LoadError(f"{PEFT_WEIGHTS} has no tensors")
    result = {}
    for module, halves in modules.items():
        down, up = _checked(halves, shapes(module))
        result[module] = Factors(down, up * np.float32(scale * _scaling(config, module, len(down))))
    return result


def _check_config(config: Any) -> None:
    if not isinstance(config, dict) or str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise LoadError(f"{PEFT_CONFIG} is not that of a LoRA adapter")
    for name in filter(config.get, _UNSERVED):
        raise LoadError(f"it uses `{name}`, which is not served")
    if (start := str(config.get("init_lora_weights")).lower()).startswith(_CHANGES_THE_BASE):
        raise LoadError(f"it is a {start} adapter; have peft convert it to plain LoRA")


def _checked(
    halves: dict[str, tuple[str, NDArray[np.float32]]], shape: tuple[int, ...] | None
) -> Factors:
    first, _ = next(iter(halves.values()))
    if shape is None:
        raise LoadError(f"the tensor {first} is for no projection that this model can adapt")
    if len(halves) < 2:
        raise LoadError(f"the tensor {first} lacks its other half")
    rank = max((1, *halves["A"][1].shape[:1]))
    for half, expected in (("A", (rank, shape[1])), ("B", (shape[0], rank))):
        key, values = halves[half]
        if values.shape != expected:
            raise LoadError(
                f"the tensor {key} has the shape {list(values.shape)}, and this model needs "
                f"{list(expected)}; it was trained for another model"
            )
        if not np.isfinite(values).all():
            raise LoadError(f"the tensor {key} has values that are not numbers")
    return Factors(halves["A"][1], halves["B"][1])


def _scaling(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = float(next(own, config.get("lora_alpha", 8)))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

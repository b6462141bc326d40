"""Loads a checkpoint with transformers, and nothing that could run code unless it is allowed."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.distributed.configuration_utils import DistributedConfig

from backends.errors import LoadError
from backends.spec import ModelSpec
from backends.system.files import read_json
from backends.system.logs import one_line


def load_config(spec: ModelSpec, folder: Path) -> Any:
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
    spec: ModelSpec,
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
    try:
        model, report = kind.from_pretrained(
            folder,
            dtype=dtype,
            **place,
            attn_implementation=attention,
            use_safetensors=None if spec.allow_pickle else True,
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
        )
    except SafetensorError as error:
        raise LoadError(f"the weights in {folder} are truncated or damaged ({error})") from error
    except (ValueError, OSError, ImportError) as error:
        raise LoadError(one_line(error)[:400]) from error
    # transformers would fill these with random numbers. An embedder never uses its pooler.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise LoadError(
            f"the weights in {folder} lack {missing[0]} ({len(missing)} tensors in all)"
        )
    return model.eval().requires_grad_(False)

"""Loads a LoRA adapter into libllama, converting it first if it is a PEFT folder."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from gguf import MODEL_ARCH, GGUFReader, GGUFValueType, GGUFWriter, get_tensor_name_map

from backends.artifacts.adapters import locate_adapter
from backends.artifacts.peft_files import read_peft
from backends.base import Adapter
from backends.errors import LoadError
from backends.llamacpp.convert.tensors import interleaved
from backends.llamacpp.library import lib, take_error
from backends.llamacpp.model import GGUFModel, check_magic

_CONVERTIBLE = {"llama": MODEL_ARCH.LLAMA, "qwen2": MODEL_ARCH.QWEN2, "qwen3": MODEL_ARCH.QWEN3}
# libllama ends the process if one of these has another type.
_KEY_TYPES = {
    "general.type": GGUFValueType.STRING,
    "general.architecture": GGUFValueType.STRING,
    "adapter.type": GGUFValueType.STRING,
    "adapter.lora.alpha": GGUFValueType.FLOAT32,
}


def load_adapter(model: GGUFModel, adapter: Adapter) -> Any:
    """libllama's handle. The caller applies the adapter's scale."""
    path = locate_adapter(adapter.folder, adapter.path)
    if path.is_file():
        _check_gguf(path)
        return _open(model, path)
    with TemporaryDirectory() as folder:
        _convert(model, path, converted := Path(folder, "adapter.gguf"))
        return _open(model, converted)


def _open(model: GGUFModel, path: Path) -> Any:
    take_error()
    if not (handle := lib.llama_adapter_lora_init(model.handle, os.fsencode(path))):
        raise LoadError(take_error().removeprefix("failed to apply lora adapter: "))
    return handle


def _check_gguf(path: Path) -> None:
    """For what libllama would pass over in silence, or abort on."""
    check_magic(path)
    try:
        reader = GGUFReader(path)
    except (ValueError, IndexError) as error:
        raise LoadError(f"{path} is truncated or damaged ({error})") from error
    for key, kind in _KEY_TYPES.items():
        if key in reader.fields and reader.fields[key].types != [kind]:
            raise LoadError(f"its {key} is not a {kind.name.lower()}")
    if "adapter.type" not in reader.fields or not reader.tensors:
        raise LoadError(f"{path} is not a LoRA adapter")
    if "adapter.alora.invocation_tokens" in reader.fields:
        raise LoadError("it is an activated LoRA, which is not served")
    for tensor in reader.tensors:
        if not tensor.name.endswith((".lora_a", ".lora_b")):
            raise LoadError(f"the tensor {tensor.name} is not plain LoRA on a projection")


def _convert(model: GGUFModel, folder: Path, target: Path) -> None:
    if model.architecture not in _CONVERTIBLE:
        raise LoadError(
            f"a PEFT folder cannot be converted for a {model.architecture} model; make a GGUF "
            "adapter with llama.cpp's convert_lora_to_gguf.py, or use the torch backend"
        )
    names = get_tensor_name_map(
        _CONVERTIBLE[model.architecture], lib.llama_model_n_layer(model.handle)
    )
    shapes = {each.name: each.shape for each in model.tensors if len(each.shape) == 2}

    def name_of(module: str) -> str:
        return f"{names.get_name(module)}.weight"

    modules = read_peft(folder, lambda module: shapes.get(name_of(module)), 1.0)
    writer = GGUFWriter(target, model.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for module, (down, up) in modules.items():
        name = name_of(module)
        if model.architecture == "llama" and name.endswith((".attn_q.weight", ".attn_k.weight")):
            queries = shapes[name.replace("attn_k", "attn_q")][0]
            up = interleaved(up, queries // lib.llama_model_n_head(model.handle))
        writer.add_tensor(f"{name}.lora_a", np.ascontiguousarray(down))
        writer.add_tensor(f"{name}.lora_b", np.ascontiguousarray(up))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

"""Converts one checkpoint to one GGUF file."""

import ctypes
import logging
import os
from pathlib import Path

import msgspec
import numpy as np
from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, GGUFValueType, GGUFWriter, LlamaFileType

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.head import read_head
from backends.artifacts.progress import Progress, meter, report
from backends.errors import LoadError
from backends.llamacpp.convert.architectures import (
    architecture_of,
    exact_context,
    write_hyperparameters,
)
from backends.llamacpp.convert.choice import official_architecture
from backends.llamacpp.convert.formats import FLOAT_FORMATS, choose_format
from backends.llamacpp.convert.official.job import ConverterError, Job
from backends.llamacpp.convert.official.package import source_tree
from backends.llamacpp.convert.official.running import run
from backends.llamacpp.convert.tensors import Tensor, plan_tensors
from backends.llamacpp.convert.vocabulary import write_vocabulary
from backends.llamacpp.keys import CONVENTIONS_KEY, HEAD_KEY, POOLING_TYPES, SAMPLING_KEYS
from backends.llamacpp.library import lib, take_error
from backends.system.files import atomic, scratch_beside
from backends.system.hardware import usable_cores

log = logging.getLogger(__name__)


def convert(
    checkpoint: Checkpoint, output: Path, quant: str | None, name: str, *, trusted: bool = False
) -> None:
    """`trusted` lets llama.cpp's converter run the repo's own tokenizer."""
    quant = choose_format(checkpoint, quant)
    architecture = official_architecture(checkpoint)

    def write(path: Path, number_format: str | None) -> None:
        if architecture:
            run(_job(checkpoint, architecture, path, number_format, name, trusted))
            _check_loads(path, name)
        else:
            _write(checkpoint, path, number_format, name)

    try:
        with atomic(output) as partial:
            # llama.cpp's converter keeps weights such as MXFP4, which libllama will not requantise.
            if quant in FLOAT_FORMATS or (architecture and quant == "q8_0"):
                write(partial, quant)
                return
            with scratch_beside(output, "unquantised") as unquantised:
                write(unquantised, None)
                log.info("quantising %s to %s", name, quant.upper())
                report(Progress("converting", f"{name} to {quant.upper()}"))
                _quantize(unquantised, partial, quant)
    except OSError as error:
        raise LoadError(f"cannot write {output}: {error.strerror or error}") from error
    except KeyError as error:
        raise LoadError(f"the model in {checkpoint.folder} lacks {error}") from error


def _job(
    checkpoint: Checkpoint,
    architecture: str,
    path: Path,
    number_format: str | None,
    name: str,
    trusted: bool,
) -> Job:
    config, metadata = checkpoint.config, _conventions(checkpoint)
    if context := exact_context(config):
        metadata["{arch}.context_length"] = context
    is_half = "float16" in (config.get("dtype"), config.get("torch_dtype"))
    return Job(
        tree=str(source_tree()),
        folder=str(checkpoint.folder),
        output=str(path),
        name=name,
        number_format=number_format or ("f16" if is_half else "bf16"),
        trust_remote_code=trusted,
        embedder_architecture=architecture if checkpoint.pooling else None,
        metadata=metadata,
    )


def _check_loads(path: Path, name: str) -> None:
    """llama.cpp's converter can write what libllama then refuses. This reads only the header."""
    params = lib.llama_model_default_params()
    params.no_alloc, params.load_mode, params.n_gpu_layers = True, lib.LLAMA_LOAD_MODE_NONE, 0
    if not (model := lib.llama_model_load_from_file(os.fsencode(path), params)):
        problem = f"libllama cannot load the conversion of {name} ({take_error()})"
        raise ConverterError(problem, is_lasting=True)
    lib.llama_model_free(model)


def _file_type(quant: str) -> LlamaFileType:
    return LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"]


def _write(checkpoint: Checkpoint, path: Path, quant: str | None, name: str) -> None:
    architecture = architecture_of(checkpoint.config)
    tensors = plan_tensors(checkpoint, quant and quant.upper())
    embeddings = {tensor.name: tensor for tensor in tensors}["token_embd.weight"]
    writer = GGUFWriter(path, MODEL_ARCH_NAMES[architecture])
    try:
        writer.add_name(name)
        writer.add_file_type(_file_type(embeddings.dtype.lower()))
        write_hyperparameters(writer, checkpoint.config)
        write_vocabulary(writer, checkpoint, size=embeddings.shape[0])
        _write_conventions(writer, checkpoint, architecture)
        _write_tensors(writer, tensors, name)
    finally:
        writer.close()


def _conventions(checkpoint: Checkpoint) -> dict[str, str | int]:
    """The metadata that Hearthgate wants from either converter."""
    metadata: dict[str, str | int] = {
        CONVENTIONS_KEY: msgspec.json.encode(checkpoint.conventions).decode()
    }
    if pooling := checkpoint.pooling or ("rank" if checkpoint.is_reranker else None):
        metadata["{arch}.pooling_type"] = POOLING_TYPES[pooling]
    if (head := read_head(checkpoint)).layers:
        metadata[HEAD_KEY] = head.to_text()
    return metadata


def _write_conventions(
    writer: GGUFWriter, checkpoint: Checkpoint, architecture: MODEL_ARCH
) -> None:
    metadata = _conventions(checkpoint)
    if architecture == MODEL_ARCH.BERT:
        metadata.setdefault("{arch}.pooling_type", POOLING_TYPES["mean"])
    for key, value in metadata.items():
        kind = GGUFValueType.STRING if isinstance(value, str) else GGUFValueType.UINT32
        writer.add_key_value(key.format(arch=writer.arch), value, kind)
    for field, default in checkpoint.conventions.sampling_defaults.items():
        if field == "top_k":
            writer.add_int32(SAMPLING_KEYS[field], int(default))
        else:
            writer.add_float32(SAMPLING_KEYS[field], default)


def _write_tensors(writer: GGUFWriter, tensors: list[Tensor], name: str) -> None:
    for tensor in tensors:
        # With a raw type, the numpy dtype is ignored unless it is uint8.
        writer.add_tensor_info(
            tensor.name, tensor.shape, np.dtype(np.float32), tensor.size_bytes, tensor.ggml_type
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    total = sum(tensor.size_bytes for tensor in tensors)
    with meter("converting", name)(total=total) as bar:
        for tensor in tensors:
            writer.write_tensor_data(tensor.read())
            bar.update(tensor.size_bytes)


def _quantize(source: Path, target: Path, quant: str) -> None:
    params = lib.llama_model_quantize_default_params()
    params.ftype = _file_type(quant)
    params.nthread = usable_cores()
    if lib.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.pointer(params)):
        raise LoadError(f"cannot quantise to {quant.upper()}: {take_error()}")

"""Converts one checkpoint to one GGUF file."""

import ctypes
import logging
import os
from pathlib import Path

import msgspec
import numpy as np
from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, GGUFWriter, LlamaFileType, PoolingType

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.progress import Progress, meter, report
from backends.errors import LoadError
from backends.llamacpp.convert.architectures import architecture_of, write_hyperparameters
from backends.llamacpp.convert.formats import FLOAT_FORMATS, choose_format
from backends.llamacpp.convert.tensors import Tensor, plan_tensors
from backends.llamacpp.convert.vocabulary import write_vocabulary
from backends.llamacpp.keys import CONVENTIONS_KEY, POOLING_TYPES, SAMPLING_KEYS
from backends.llamacpp.library import lib, take_error
from backends.system.files import atomic, scratch_beside
from backends.system.hardware import usable_cores

log = logging.getLogger(__name__)


def convert(checkpoint: Checkpoint, output: Path, quant: str | None, name: str) -> None:
    quant = choose_format(checkpoint, quant)
    try:
        with atomic(output) as partial:
            if quant in FLOAT_FORMATS:
                _write(checkpoint, partial, quant, name)
                return
            with scratch_beside(output, "unquantised") as unquantised:
                _write(checkpoint, unquantised, None, name)
                log.info("quantising %s to %s", name, quant.upper())
                report(Progress("converting", f"{name} to {quant.upper()}"))
                _quantize(unquantised, partial, quant)
    except OSError as error:
        raise LoadError(f"cannot write {output}: {error.strerror or error}") from error
    except KeyError as error:
        raise LoadError(f"the model in {checkpoint.folder} lacks {error}") from error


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


def _write_conventions(
    writer: GGUFWriter, checkpoint: Checkpoint, architecture: MODEL_ARCH
) -> None:
    writer.add_string(CONVENTIONS_KEY, msgspec.json.encode(checkpoint.conventions).decode())
    for field, value in checkpoint.conventions.sampling_defaults.items():
        if field == "top_k":
            writer.add_int32(SAMPLING_KEYS[field], int(value))
        else:
            writer.add_float32(SAMPLING_KEYS[field], value)
    if checkpoint.is_reranker:
        writer.add_pooling_type(PoolingType.RANK)
    elif pooling := checkpoint.pooling or ("mean" if architecture == MODEL_ARCH.BERT else None):
        writer.add_pooling_type(PoolingType(POOLING_TYPES[pooling]))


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

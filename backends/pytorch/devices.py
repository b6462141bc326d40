"""Chooses the device and the number format from the hardware."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from backends.errors import LoadError


def choose_device(wanted: str) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = [*(f"cuda:{index}" for index in range(gpus))]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    name = {"auto": present[0], "cuda": "cuda:0"}.get(wanted, wanted)
    if name not in present:
        raise LoadError(
            f"`device` is {wanted}, but torch {torch.__version__} sees only {', '.join(present)}"
        )
    device = torch.device(name)
    if device.type == "cuda":
        # Triton and CUDA graphs work on the current device.
        torch.cuda.set_device(device)
    return device


def choose_dtype(wanted: str, device: torch.device, stored: torch.dtype | None) -> torch.dtype:
    if wanted != "auto":
        dtype: torch.dtype = getattr(torch, wanted)
        return dtype
    if device.type == "cpu":
        # Without instructions for it, bfloat16 prefills several times slower than float32.
        native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
        return torch.bfloat16 if native and stored == torch.bfloat16 else torch.float32
    if stored == torch.float16:
        return torch.float16
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def free_device_bytes(device: torch.device) -> int | None:
    """None where the device uses the machine's own memory."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception class of its own."""
    signs = ("out of memory", "can't allocate memory", "bad_alloc")
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs))


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.asarray(values, dtype))
    if device.type == "cuda":
        # From pinned memory the copy joins the queue, where otherwise it would wait for it.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)

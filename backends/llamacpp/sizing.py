"""How large a context a model gets from its settings. Nothing is allocated here."""

from dataclasses import dataclass
from typing import Any

import psutil

from backends.errors import LoadError
from backends.llamacpp.keys import POOLING_TYPES
from backends.llamacpp.library import lib
from backends.llamacpp.model import GGUFModel
from backends.spec import ModelSpec

MOST_RUNNING = 64
ENCODER_BATCH_TOKENS = 256
# Forks and evictions need a few slots beyond those of the running sequences.
FEWEST_SPARE_SLOTS = 3
# More slots would park more prompts, but libllama's cost per step grows with their square.
PARKING_SLOTS = 32
# Each sequence id adds a window to the cache of a sliding-window model's short-sighted layers.
# By default that cache is this part of what it would be if it held every token.
_WINDOW_SHARE = 4
_FEWEST_WINDOWS = 9
_CHECKPOINT_SHARE_OF_MEMORY = 16
_CACHE_TYPES: dict[str, dict[str, int]] = {
    # Never float32: flash attention would convert the whole cache to float16 in every step.
    "auto": {},
    "float16": {},
    "mixed": {"type_v": lib.GGML_TYPE_Q8_0},
    "int8": {"type_k": lib.GGML_TYPE_Q8_0, "type_v": lib.GGML_TYPE_Q8_0},
}


@dataclass(frozen=True)
class Sizing:
    max_running: int
    # The context has one more sequence id than this, through which tokens are saved.
    slots: int
    capacity: int
    batch_tokens: int
    batch_rows: int
    # In the host's memory, and only as they are taken.
    checkpoint_bytes: int
    # Fields of `llama_context_params`.
    settings: dict[str, Any]


def sizing(model: GGUFModel, spec: ModelSpec, context: int) -> Sizing:
    capacity = spec.cache_tokens or 2 * context
    if capacity < context:
        raise LoadError(f"`cache_tokens` ({capacity}) must be at least `context` ({context})")
    window: int = lib.llama_model_n_swa(model.handle)
    max_running, slots = _places(spec, _cheap_slots(window, capacity), has_state=model.has_state)
    batch_tokens, ids = min(spec.batch_tokens or 512, capacity), slots + 1
    # libllama wants room for one row per id, whatever the batch holds.
    batch_rows = min(max(max_running, 64), batch_tokens)
    settings = {
        "n_ctx": max(capacity, ids),
        "n_batch": max(batch_tokens, ids),
        "n_ubatch": max(batch_tokens, ids),
        "n_seq_max": ids,
        "n_outputs_max": max(batch_rows, ids),
        "swa_full": False,
        **_CACHE_TYPES[spec.kv_cache],
    }
    checkpoint_bytes = _checkpoint_bytes(spec) if model.has_state or window else 0
    return Sizing(
        max_running, slots, capacity, batch_tokens, batch_rows, checkpoint_bytes, settings
    )


def encoder_settings(
    model: GGUFModel, spec: ModelSpec, context: int, pooling: str
) -> dict[str, Any]:
    """Fields of `llama_context_params`. Pooling needs all of an input in one pass."""
    inputs = 4 if model.has_state else 64
    room = max(context, spec.batch_tokens or ENCODER_BATCH_TOKENS, inputs)
    sizes = {"n_ctx": room, "n_batch": room, "n_ubatch": room, "n_seq_max": inputs}
    return {"embeddings": True, "pooling_type": POOLING_TYPES[pooling], **sizes}


def _cheap_slots(window: int, capacity: int) -> int:
    """How many slots the attention layers allow without much more memory."""
    if not window or _FEWEST_WINDOWS * window >= capacity:
        return int(lib.llama_max_parallel_sequences())
    return max(_FEWEST_WINDOWS, capacity // (_WINDOW_SHARE * window)) - 1


def _places(spec: ModelSpec, cheap_slots: int, *, has_state: bool) -> tuple[int, int]:
    """The running sequences and the slots."""
    most_slots: int = lib.llama_max_parallel_sequences() - 1
    running = spec.max_running or min(MOST_RUNNING, cheap_slots - FEWEST_SPARE_SLOTS)
    if running > (most := most_slots - FEWEST_SPARE_SLOTS):
        raise LoadError(f"`max_running` can be at most {most} on llama.cpp")
    # A recurrent state is allocated in full for every slot, used or not.
    spare = 4 if has_state else min(PARKING_SLOTS, cheap_slots - running)
    return running, min(running + max(spare, FEWEST_SPARE_SLOTS), most_slots)


def _checkpoint_bytes(spec: ModelSpec) -> int:
    if spec.checkpoint_memory is None:
        return int(psutil.virtual_memory().total) // _CHECKPOINT_SHARE_OF_MEMORY
    return spec.checkpoint_memory

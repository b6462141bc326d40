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
# A recurrent state is allocated in full for every slot, used or not.
_SPARE_STATES = 4
# Each slot adds a window to the cache of sliding-window layers. By default, the running ones
# take this part of what those layers would need for every token.
_WINDOW_SHARE = 8
_FEWEST_RUNNING_WINDOWS = 6
_SPARE_WINDOW_TOKENS = 2048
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
    max_running, slots = _places(spec, window, capacity, has_state=model.has_state)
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
    # libllama aborts in pooling by the mean unless this divides evenly among the inputs.
    room += -room % inputs
    sizes = {"n_ctx": room, "n_batch": room, "n_ubatch": room, "n_seq_max": inputs}
    settings = {"embeddings": True, "pooling_type": POOLING_TYPES[pooling], **sizes}
    # A file of T5's encoder does not say that it attends both ways, and would be run causally.
    if lib.llama_model_has_encoder(model.handle):
        settings["attention_type"] = lib.LLAMA_ATTENTION_TYPE_NON_CAUSAL
    return settings


def _places(spec: ModelSpec, window: int, capacity: int, *, has_state: bool) -> tuple[int, int]:
    """The running sequences and the slots."""
    running, spare = MOST_RUNNING, _SPARE_STATES if has_state else PARKING_SLOTS
    if window:
        spare = min(spare, max(FEWEST_SPARE_SLOTS, _SPARE_WINDOW_TOKENS // window))
        fitting = max(_FEWEST_RUNNING_WINDOWS, capacity // (_WINDOW_SHARE * window))
        # The windows never take more than `capacity` together, so beyond that more are free.
        if (fitting + spare) * window < capacity:
            running = min(running, fitting)
    running = spec.max_running or running
    most_slots: int = lib.llama_max_parallel_sequences() - 1
    if running > (most := most_slots - FEWEST_SPARE_SLOTS):
        raise LoadError(f"`max_running` can be at most {most} on llama.cpp")
    return running, min(running + spare, most_slots)


def _checkpoint_bytes(spec: ModelSpec) -> int:
    if spec.checkpoint_memory is None:
        return int(psutil.virtual_memory().total) // _CHECKPOINT_SHARE_OF_MEMORY
    return spec.checkpoint_memory

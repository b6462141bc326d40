"""What loading a model would give, found from its headers alone."""

from collections.abc import Callable
from dataclasses import replace

import msgspec

from backends.base import ModelInfo, Plan
from backends.errors import LoadError
from backends.planning.memory import Memory
from backends.planning.planner import plan
from backends.planning.shape import Shape
from backends.spec import ModelSpec


class Survey(msgspec.Struct, frozen=True):
    info: ModelInfo
    # Why it would not be loaded. Its `info` then has no context.
    refusal: str | None = None
    # The most that it and other models can have of the GPUs.
    gpu_room: int = 0


def with_plan(info: ModelInfo, chosen: Plan) -> ModelInfo:
    on_gpus = sum(chosen.gpu_bytes)
    return replace(
        info,
        context=chosen.context,
        max_running=chosen.max_running,
        memory_bytes=on_gpus,
        gpu_bytes=on_gpus,
        plan=chosen,
    )


def surveyed(
    info: ModelInfo, shape_for: Callable[[int | None], Shape], memory: Memory, spec: ModelSpec
) -> Survey:
    try:
        chosen = plan(shape_for, memory, spec)
    except LoadError as error:
        return Survey(info, str(error))
    return Survey(with_plan(info, chosen), gpu_room=sum(memory.usable().gpus))

"""The memory that this machine, the settings and the other models leave for one model."""

from collections.abc import Sequence
from pathlib import Path

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.hub import describe, find_local, weights_bytes
from backends.artifacts.sources import Source
from backends.errors import LoadError
from backends.planning import wording
from backends.planning.memory import FREE, Memory
from backends.planning.room import given_room
from backends.spec import ModelSpec
from backends.system.hardware import plannable_memory


def offered_memory(
    spec: ModelSpec, gpus: Sequence[int] = (), *, is_unified: bool = False
) -> Memory:
    """`gpus` has the free bytes of each GPU that the backend would use."""
    room = given_room()
    free, gpu_free = plannable_memory() + room.yielding, sum(gpus) + room.gpu_yielding
    gpu_budget = None if is_unified else room.gpu_budget
    host, host_origin = _limit(free, spec.host_memory, room.budget, room.copies, "")
    on_gpus, gpu_origin = _limit(gpu_free, spec.gpu_memory, gpu_budget, room.copies, "gpu_")
    home = Path(room.home)
    draft = _size_if_here(spec.draft.parsed_source, home) if spec.draft else 0
    return Memory(
        host=host,
        gpus=tuple(on_gpus * max(1, each) // max(1, sum(gpus)) for each in gpus),
        is_unified=is_unified,
        promised=2 * draft + (0 if spec.host_memory else room.promised),
        neighbours=draft + sum(_size_if_here(source, home) for source in room.neighbours),
        copies=room.copies if host == free else 1,
        gpu_copies=room.gpu_copies if on_gpus == gpu_free else 1,
        host_origin=host_origin,
        gpu_origin=gpu_origin,
    )


def check_download(
    spec: ModelSpec,
    home: Path,
    memory: Memory,
    bits: float | None = None,
    *,
    is_divisible: bool = True,
) -> None:
    """Refuses weights that cannot fit before they are fetched. `bits` is for a conversion."""
    if find_local(source := spec.parsed_source, home):
        return
    weights, parameters = weights_bytes(source, home), 0
    if folder := describe(source, home):
        stored = Checkpoint(folder).config
        dtype = stored.get("dtype") or stored.get("torch_dtype")
        parameters = weights // (2 if dtype in ("bfloat16", "float16") else 4)
        weights = int(parameters * (bits or 16) / 8)
    usable = memory.usable()
    uses_host = is_divisible or not memory.gpus or memory.is_unified
    room = usable.host * uses_host + (0 if memory.is_unified else sum(usable.gpus))
    if weights > room:
        raise LoadError(wording.download_refusal(weights, parameters, memory, room, uses_host))


def _limit(
    free: int, own: int | None, budget: int | None, copies: int, gpu: str
) -> tuple[int, str]:
    """A model's own setting may exceed what is free, since the system can page weights in."""
    limit, origin = (own, f"that `{gpu or 'host_'}memory` gives") if own else (free, FREE)
    if budget and budget // copies < limit:
        return budget // copies, f"that `{gpu}memory_budget` allows"
    return limit, origin


def _size_if_here(source: Source, home: Path) -> int:
    try:
        return weights_bytes(source, home) if find_local(source, home) else 0
    except (LoadError, OSError):
        # Its own load will say what is wrong with it.
        return 0

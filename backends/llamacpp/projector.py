"""Finds a model's projector, or the reason why it has to do without."""

import importlib
import logging
from pathlib import Path
from typing import NamedTuple

from backends.artifacts import hub
from backends.errors import LoadError
from backends.llamacpp.convert.projectors import converted_projector, has_tower
from backends.llamacpp.inventory import is_whole, list_tensors, read_text
from backends.spec import ModelSpec

log = logging.getLogger(__name__)

# The patches of the largest tile: libmtmd scales most models' pictures to at most this many.
_MOST_PATCHES = 16_384
_FIXED_PATCHES = {"idefics3": 1024, "internvl": 1024, "llama4": 1024, "mlp": 1024, "gemma3": 4096}
# Activations of the widest layer that are held at once, in float32.
_BYTES_PER_ACTIVATION = 2 * 4
# For what the engine keeps of images, and the pixels of those that it is encoding.
KEPT_BYTES = 384 * 2**20


class Projector(NamedTuple):
    path: Path | None = None
    why_not: str = ""
    # In a survey: loading the model would download or convert it.
    is_to_come: bool = False

    @property
    def device_bytes(self) -> int:
        """Its weights, and the memory in which it encodes its largest tile."""
        if not self.path:
            return 0
        tensors = list_tensors(self.path)
        widest = max((max(t.shape) for t in tensors if t.name.startswith("v.blk.")), default=0)
        patches = _FIXED_PATCHES.get(read_text(self.path, "clip.projector_type"), _MOST_PATCHES)
        return sum(t.size_bytes for t in tensors) + patches * widest * _BYTES_PER_ACTIVATION


def find_projector(
    spec: ModelSpec, home: Path, *, fetch: bool = True, retry: bool = False
) -> Projector:
    """For a model whose own files are here. Only a projector that is named must be there."""
    try:
        return _find(spec, home, fetch, retry)
    except LoadError as error:
        return without(spec, error)


def without(spec: ModelSpec, error: LoadError) -> Projector:
    if isinstance(spec.mmproj, str):
        raise LoadError(f"its `mmproj`: {error}") from error
    log.warning("%s will take no images: %s", spec.parsed_source.name, error)
    return Projector(why_not=str(error))


def _find(spec: ModelSpec, home: Path, fetch: bool, retry: bool) -> Projector:
    source, named = spec.parsed_source, spec.mmproj if isinstance(spec.mmproj, str) else None
    model = hub.locate(source, home)
    converts = not named and model.is_dir() and has_tower(model)
    path = hub.find_projector(source, home, named) if named or not model.is_dir() else None
    if not (path or converts):
        return Projector()
    if not spec.mmproj:
        return Projector(why_not="its `mmproj` setting is false")
    _check_library()
    if not path:
        path = converted_projector(model, source, home, convert=fetch, retry=retry)
    elif fetch:
        hub.fetch_companion(source, home, path)
    if not (fetch or path.exists()):
        return Projector(is_to_come=True)
    if not is_whole(path):
        raise LoadError(f"the projector {path} is damaged, or is not a GGUF file")
    return Projector(path)


def _check_library() -> None:
    try:
        importlib.import_module("llama_cpp.mtmd_cpp")
    except (OSError, RuntimeError, AttributeError) as error:
        raise LoadError(
            "llama-cpp-python was built without libmtmd; docs/install.md says how to build it again"
        ) from error

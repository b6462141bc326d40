"""Which file is a GGUF model's projector: the vision tower that lets it see."""

import re
from pathlib import PurePosixPath

from backends.artifacts.sources import is_companion, is_gguf, split_stem

_PROJECTOR = re.compile(r"mmproj|projector", re.IGNORECASE)
# Words that say what a file is, and not whose.
_KIND = re.compile(r"mmproj|projector|model|vision|ud|(i?q|b?fp?|mxfp)\d.*")
# The best first. F32 is twice the size for nothing, and many processors are slow at BF16.
_FORMATS = ("f16", "bf16", "q8_0", "f32")


def is_projector(name: str) -> bool:
    return is_gguf(name) and bool(_PROJECTOR.search(PurePosixPath(name).name))


def choose_projector(names: list[str], model: str) -> str | None:
    """Another model's projector can load and give nonsense, so a folder of many needs its name."""
    own = _family(model)
    projectors = [name for name in names if is_projector(name)]
    named = [name for name in projectors if _family(name) == own]
    families = {_family(name) for name in names if is_gguf(name) and not is_companion(name)}
    if not named and families <= {own} and len(set(map(_family, projectors))) == 1:
        named = projectors
    return min(named, key=lambda name: (_distance(name, model), _rank(name), name), default=None)


def _family(name: str) -> tuple[str, ...]:
    words = re.split(r"[-. ]+", split_stem(PurePosixPath(name).name).lower())[:-1]
    return tuple(word for word in words if not _KIND.fullmatch(word))


def _distance(name: str, model: str) -> bool:
    return PurePosixPath(name).parent != PurePosixPath(model).parent


def _rank(name: str) -> int:
    words = re.split(r"[-./ ]+", name.lower().replace("fp", "f"))
    return min((_FORMATS.index(word) for word in words if word in _FORMATS), default=len(_FORMATS))

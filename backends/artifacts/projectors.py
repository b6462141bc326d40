"""Which file is a GGUF model's projector, the vision tower that lets it see, or its draft head."""

import re
from pathlib import PurePosixPath

from backends.artifacts.sources import is_companion, is_gguf, split_stem

_PROJECTOR = re.compile(r"mmproj|projector", re.IGNORECASE)
# Words that say what a file is, and not whose.
_KIND = re.compile(r"mmproj|projector|mtp|assistant|model|vision|ud|(i?q|b?fp?|mxfp)\d.*")
# The best first. F32 is twice the size for nothing, and many processors are slow at BF16.
_FORMATS = ("f16", "bf16", "q8_0", "f32")


def is_projector(name: str) -> bool:
    return is_gguf(name) and bool(_PROJECTOR.search(PurePosixPath(name).name))


def is_head(name: str) -> bool:
    return is_gguf(name) and PurePosixPath(name).name.lower().startswith("mtp-")


def choose_projector(names: list[str], model: str) -> str | None:
    return _choose(list(filter(is_projector, names)), names, model)


def choose_head(names: list[str], model: str) -> str | None:
    return _choose(list(filter(is_head, names)), names, model)


def _choose(companions: list[str], names: list[str], model: str) -> str | None:
    """Another model's can load and give nonsense, so in a folder of many it needs the same name."""
    own = _family(model)
    named = [name for name in companions if _family(name) == own]
    families = {_family(name) for name in names if is_gguf(name) and not is_companion(name)}
    if not named and families <= {own} and len(set(map(_family, companions))) == 1:
        named = companions
    return min(named, key=lambda name: (_distance(name, model), _rank(name), name), default=None)


def _family(name: str) -> tuple[str, ...]:
    words = re.split(r"[-. ]+", split_stem(PurePosixPath(name).name).lower())[:-1]
    return tuple(word for word in words if not _KIND.fullmatch(word))


def _distance(name: str, model: str) -> bool:
    return PurePosixPath(name).parent != PurePosixPath(model).parent


def _rank(name: str) -> int:
    words = re.split(r"[-./ ]+", name.lower().replace("fp", "f"))
    return min((_FORMATS.index(word) for word in words if word in _FORMATS), default=len(_FORMATS))

"""What a model's `source` names: something on disk, or a hub repository."""

import re
from dataclasses import dataclass
from pathlib import Path

from backends.errors import LoadError

_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_QUANT_SUFFIX = re.compile(r"(.+):([\w-]+)")
_SPLIT_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
# Files that go beside a model: projectors, speculative drafts and tables of embeddings.
_DRAFTS = "eagle3?|mtp|dflash|dspark|draft"
_COMPANION = re.compile(rf"mmproj|projector|(^|/)({_DRAFTS}|ple)-[^/]*$", re.IGNORECASE)
# Whole models have such names too, as Qwen3-MTP-Q4_K_M.gguf has.
_PERHAPS_COMPANION = re.compile(
    rf"(^|[-._/])({_DRAFTS}|no-ple|imatrix|lora|vocoder)[-._/]", re.IGNORECASE
)


@dataclass(frozen=True)
class Source:
    location: str
    quant: str | None = None
    # Whether files that can run code may be fetched.
    pickles: bool = False
    code: bool = False
    # For a backend with a format of its own: the files to take, wherever in the repo they lie.
    patterns: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str, quant: str | None = None) -> "Source":
        text = text.strip()
        if match := _QUANT_SUFFIX.fullmatch(text):
            return cls(match[1], match[2].lower())
        return cls(text, quant)

    def __str__(self) -> str:
        return f"{self.location}:{self.quant.upper()}" if self.quant else self.location

    @property
    def path(self) -> Path:
        return Path(self.location).expanduser()

    @property
    def is_local(self) -> bool:
        return self.path.exists() or is_gguf(self.location) or not _REPO.fullmatch(self.location)

    @property
    def name(self) -> str:
        """A short name without a slash, which the Agents SDK would read as a provider."""
        name = self.path.resolve().name if self.path.name in ("", "..") else self.path.name
        whole = split_stem(name)
        return whole[: -len(".gguf")] if is_gguf(whole) else whole


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_companion(name: str) -> bool:
    return is_gguf(name) and bool(_COMPANION.search(name))


def split_stem(name: str) -> str:
    """The name that a split file would have in one piece."""
    match = _SPLIT_PART.fullmatch(name)
    return match[1] + match[4] if match else name


def split_parts(name: str) -> list[str]:
    """Every file of the model that `name` is a part of, in order."""
    match = _SPLIT_PART.fullmatch(name)
    if not match:
        return [name]
    stem, _, total, suffix = match.groups()
    return [f"{stem}-{part:05d}-of-{total}{suffix}" for part in range(1, int(total) + 1)]


def choose_gguf(names: list[str], quant: str | None, where: str) -> list[str]:
    """The parts of the one model among `names` that has the wanted quantisation."""
    models = _models(names, where)
    if quant is None and len(models) == 1:
        return split_parts(*models.values())
    for wanted in [quant] if quant else ["q4_k_m", "q8_0", "f16", "bf16"]:
        # The end is anchored so that Q6_K does not pick Q6_K_L, nor F16 BF16.
        pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}([-./])", re.IGNORECASE)
        if matches := [stem for stem in models if pattern.search(stem)]:
            return split_parts(models[min(matches, key=len)])
    top = [name for name in models.values() if "/" not in name]
    if quant is None and len(top) == 1:
        return split_parts(top[0])
    problem = f"has no {quant.upper()} file" if quant else "holds several models"
    raise LoadError(f"{where} {problem}; add :QUANT to pick from {', '.join(models)}")


def _models(names: list[str], where: str) -> dict[str, str]:
    """One part of each model, by the name that the model would have in one piece."""
    files = sorted(filter(is_gguf, names))
    possible = [name for name in files if not is_companion(name)]
    if not possible:
        raise LoadError(f"{where} has no model, only drafts or projectors such as {files[0]}")
    certain = [name for name in possible if not _PERHAPS_COMPANION.search(name)]
    return {split_stem(name): name for name in certain or possible}

"""Finds a source's files, downloading them from the model hub only when they are missing."""

import logging
import os
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import msgspec

from backends.artifacts.sources import Source, choose_gguf, is_gguf, split_parts
from backends.errors import LoadError
from backends.system.files import atomic
from backends.system.logs import one_line

log = logging.getLogger(__name__)

# None of the other runtimes' exports that repositories carry.
_DESCRIPTIONS = ["*.json", "[0-9]_*/config.json"]
_DESCRIPTIONS += ["chat_template.jinja", "additional_chat_templates/*.jinja"]
_OLDER_TOKENIZERS = ["vocab.txt", "merges.txt", "*.model"]


class _Download(msgspec.Struct):
    root: str
    files: Annotated[list[str], msgspec.Meta(min_length=1)]


def locate(source: Source, home: Path, *, refresh: bool = False) -> Path:
    """A GGUF file (the first, if it is split) or a folder with a safetensors checkpoint."""
    if source.is_local:
        return _locate_on_disk(source)
    name = f"{source.location}:{source.quant or ''}{'+bin' * source.pickles}{'+py' * source.code}"
    record = home / "downloads" / f"{quote(name, safe='')}.json"
    if refresh or (known := _recorded(record)) is None:
        root, files = _download(source)
        known = _Download(str(root), files)
        # Written last: the hub's cache cannot tell a finished download from an interrupted one.
        with atomic(record) as partial:
            partial.write_bytes(msgspec.json.encode(known))
    first = known.files[0]
    return Path(known.root, first) if is_gguf(first) else Path(known.root)


def _recorded(record: Path) -> _Download | None:
    """None if the record is missing or damaged, or if a file that it names has gone."""
    try:
        known = msgspec.json.decode(record.read_bytes(), type=_Download)
    except (FileNotFoundError, ValueError, msgspec.DecodeError):
        return None
    return known if all(Path(known.root, name).exists() for name in known.files) else None


def _locate_on_disk(source: Source) -> Path:
    path = source.path
    if not path.exists():
        raise LoadError(
            f"{path} does not exist; a source is a .gguf file, a folder or a hub repo (owner/name)"
        )
    if path.is_dir():
        files = _choose([child.name for child in path.iterdir()], source)
        if not is_gguf(files[0]):
            return path
        path /= files[0]
    elif path.suffix.lower() == ".safetensors":
        return path.parent
    parts = [path.with_name(name) for name in split_parts(path.name)]
    if missing := [part for part in parts if not part.exists()]:
        raise LoadError(f"{missing[0]} is missing; a split model needs all {len(parts)} parts")
    return parts[0]


def _choose(names: list[str], source: Source) -> list[str]:
    def matching(*patterns: str) -> list[str]:
        return [
            name
            for name in names
            if any(name.count("/") == each.count("/") and fnmatch(name, each) for each in patterns)
        ]

    pickles = matching("pytorch_model*.bin")
    weights = matching("model*.safetensors") or (pickles if source.pickles else [])
    if weights and "config.json" in names:
        tokenizer = [] if "tokenizer.json" in names else _OLDER_TOKENIZERS
        return matching(*_DESCRIPTIONS, *tokenizer, *["*.py"] * source.code) + weights
    if any(map(is_gguf, names)):
        return choose_gguf(names, source.quant, source.location)
    if pickles:
        raise LoadError(
            f"{source.location} has only pickled weights, which can run code when they are "
            "loaded; if you trust them, set `allow_pickle`"
        )
    raise LoadError(
        f"{source.location} has neither a .gguf file nor config.json with model.safetensors"
    )


def _download(source: Source) -> tuple[Path, list[str]]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, hf_hub_download, model_info

    repo = source.location
    log.info("fetching %s", repo)
    try:
        listing = model_info(repo, timeout=30)
        files = _choose([file.rfilename for file in listing.siblings or []], source)
        paths = [hf_hub_download(repo, name, revision=listing.sha) for name in files]
    except LoadError:
        raise
    except errors.GatedRepoError as error:
        raise LoadError(f"{repo} is gated: accept its terms on the hub and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise LoadError(
            f"{repo} is neither on this disk nor on the hub; a private repo needs HF_TOKEN"
        ) from error
    except Exception as error:  # The hub client lets its HTTP library's own errors through.
        cause = one_line(error) or type(error).__name__
        raise LoadError(f"cannot download {repo}: {cause}") from error
    return Path(paths[0]).parents[files[0].count("/")], files

"""Finds a source's files, downloading them from the model hub only when they are missing."""

import json
import logging
import os
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import quote

from backends.artifacts.sources import Source, choose_gguf, is_gguf, split_parts
from backends.errors import LoadError
from backends.system.files import atomic, read_json
from backends.system.logs import one_line

log = logging.getLogger(__name__)

# None of the other runtimes' exports that repositories carry.
_DESCRIPTIONS = ["*.json", "chat_template.jinja", "[0-9]_*/config.json"]
_OLDER_TOKENIZERS = ["vocab.txt", "merges.txt", "*.model"]


def locate(source: Source, home: Path, *, refresh: bool = False) -> Path:
    """A GGUF file (the first, if it is split) or a folder with a safetensors checkpoint."""
    if source.is_local:
        return _locate_on_disk(source)
    name = f"{source.location}:{source.quant or ''}{'+bin' * source.pickles}{'+py' * source.code}"
    record = home / "downloads" / f"{quote(name, safe='')}.json"
    known = read_json(record, {})
    if refresh or not known or not all(Path(known["root"], n).exists() for n in known["files"]):
        root, files = _download(source)
        known = {"root": str(root), "files": files}
        # Written last: the hub's cache cannot tell a finished download from an interrupted one.
        with atomic(record) as partial:
            partial.write_text(json.dumps(known))
    first = known["files"][0]
    return Path(known["root"], first) if is_gguf(first) else Path(known["root"])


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

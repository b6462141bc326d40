"""Finds a source's files, downloading them from the model hub only when they are missing."""

import json
import logging
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import quote

from backends.errors import LoadError
from backends.files import atomic, read_json
from backends.logs import one_line
from backends.sources import Source, choose_gguf, is_gguf, split_parts

log = logging.getLogger(__name__)

# No pickles, no code and none of the other runtimes' exports that repositories carry.
_CHECKPOINT_FILES = ["*.json", "chat_template.jinja", "model*.safetensors"]


def locate(source: Source, home: Path, *, refresh: bool = False) -> Path:
    """A GGUF file (the first, if it is split) or a folder with a safetensors checkpoint."""
    if source.is_local:
        return _locate_on_disk(source.path, source.quant)
    record = home / "downloads" / f"{quote(f'{source.location}:{source.quant}', safe='')}.json"
    known = read_json(record, {})
    if refresh or not known or not all(Path(known["root"], n).exists() for n in known["files"]):
        root, files = _download(source)
        known = {"root": str(root), "files": files}
        # Written last: the hub's cache cannot tell a finished download from an interrupted one.
        with atomic(record) as partial:
            partial.write_text(json.dumps(known))
    first = known["files"][0]
    return Path(known["root"], first) if is_gguf(first) else Path(known["root"])


def _locate_on_disk(path: Path, quant: str | None) -> Path:
    if not path.exists():
        raise LoadError(
            f"{path} does not exist; a source is a .gguf file, a folder or a hub repo (owner/name)"
        )
    if path.is_dir():
        files = _choose([child.name for child in path.iterdir()], quant, str(path))
        if not is_gguf(files[0]):
            return path
        path /= files[0]
    elif path.suffix.lower() == ".safetensors":
        return path.parent
    parts = [path.with_name(name) for name in split_parts(path.name)]
    if missing := [part for part in parts if not part.exists()]:
        raise LoadError(f"{missing[0]} is missing; a split model needs all {len(parts)} parts")
    return parts[0]


def _choose(names: list[str], quant: str | None, where: str) -> list[str]:
    has_weights = any(fnmatch(name, "model*.safetensors") for name in names)
    if has_weights and "config.json" in names:
        return [name for name in names if _is_checkpoint_file(name)]
    if any(map(is_gguf, names)):
        return choose_gguf(names, quant, where)
    raise LoadError(f"{where} has neither a .gguf file nor config.json with model.safetensors")


def _is_checkpoint_file(name: str) -> bool:
    if "/" in name:
        return fnmatch(name, "[0-9]_*/config.json")
    return any(fnmatch(name, pattern) for pattern in _CHECKPOINT_FILES)


def _download(source: Source) -> tuple[Path, list[str]]:
    from huggingface_hub import errors, hf_hub_download, model_info

    repo = source.location
    log.info("fetching %s", repo)
    try:
        listing = model_info(repo, timeout=30)
        files = _choose([file.rfilename for file in listing.siblings or []], source.quant, repo)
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

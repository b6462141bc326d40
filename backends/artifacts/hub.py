"""Finds a source's files, downloading them from the model hub only when they are missing."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cachetools.func import ttl_cache

from backends.artifacts import records
from backends.artifacts.progress import meter
from backends.artifacts.projectors import choose_head, choose_projector, is_projector
from backends.artifacts.records import Download
from backends.artifacts.selection import choose_files, is_weights
from backends.artifacts.sources import Source, is_companion, is_gguf, split_parts
from backends.errors import LoadError
from backends.system.files import read_json
from backends.system.logs import one_line

log = logging.getLogger(__name__)

# The hub's client reads this when it is imported, which the functions below put off.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def locate(source: Source, home: Path, *, refresh: bool = False) -> Path:
    """A GGUF file (the first, if it is split) or a folder with a safetensors checkpoint."""
    if (source.is_local or not refresh) and (path := find_local(source, home)):
        return path
    download, is_online = _plan(source, refresh)
    if is_online:
        log.info("fetching %s", source.location)
        _download(source.location, home, Path(download.root), download.files)
        # Written last: the hub's cache cannot tell a finished download from an interrupted one.
        records.write_record(records.record_path(source, home), download)
    return download.path


def describe(source: Source, home: Path, *, refresh: bool = False) -> Path | None:
    """A checkpoint's folder, which may not hold the weights yet. None for a GGUF model."""
    if (source.is_local or not refresh) and (path := find_local(source, home)):
        return path if path.is_dir() else None
    download, _ = _plan(source, refresh)
    if is_gguf(download.files[0]):
        return None
    descriptions = [name for name in download.files if not is_weights(name)]
    _download(source.location, home, Path(download.root), descriptions)
    return download.path


def find_local(source: Source, home: Path) -> Path | None:
    """What `locate` gives, or None if that would have to ask the hub."""
    download = _local(source, home)
    return download.path if download else None


def find_projector(source: Source, home: Path, named: str | None) -> Path | None:
    """Where a model's projector is, or will be. It is `named` by a path, or by its name there."""
    if named and (path := Path(named).expanduser()).is_file():
        return path
    download = _local(source, home) or _plan(source, False)[0]
    root, offered = Path(download.root), download.projectors
    if source.is_local:
        names = _names_beside(source, root)
        best = choose_projector(names, download.files[0])
        offered = names if named else [best] if best else []
    if named and not (offered := [name for name in offered if name.lower() == named.lower()]):
        raise LoadError(f"{named} is neither a file nor a projector of {source.location}")
    return root / offered[0] if offered else None


def find_head(source: Source, home: Path) -> Path | None:
    """Where a GGUF model's draft head is, or will be, if it has a file of its own."""
    download = _local(source, home) or _plan(source, False)[0]
    root, name = Path(download.root), next(iter(download.heads), None)
    if source.is_local and is_gguf(download.files[0]):
        name = choose_head(_names_beside(source, root), download.files[0])
    return root / name if name else None


def fetch_companion(source: Source, home: Path, path: Path) -> None:
    """One that `find_projector` or `find_head` gave."""
    if not (source.is_local or path.exists()):
        root = Path((_local(source, home) or _plan(source, False)[0]).root)
        _download(source.location, home, root, [path.relative_to(root).as_posix()])


def weights_bytes(source: Source, home: Path) -> int:
    """The size of the weights that `locate` gives, whether or not they are here yet."""
    download = _local(source, home) or _plan(source, False)[0]
    root = Path(download.root)
    return sum(_size(source.location, root, name) for name in filter(is_weights, download.files))


def _local(source: Source, home: Path) -> Download | None:
    if source.is_local:
        return _on_disk(source, home)
    known = records.read_record(records.record_path(source, home))
    # An earlier release may have recorded a draft as the model.
    return known if known and known.is_whole and not is_companion(known.files[0]) else None


def _on_disk(source: Source, home: Path) -> Download:
    path = source.path
    if not path.exists():
        raise LoadError(
            f"{path} does not exist; a source is a .gguf file, a folder or a hub repo (owner/name)"
        )
    if path.is_dir():
        # The home folder may lie inside it, and a conversion there may be out of date.
        top, ours = path.resolve(), home.resolve() / "models"
        names = [name for name in _names_in(path) if top == ours or (top / name).parent != ours]
        root, files = path, _choose_nearest(names, source)
    elif path.suffix.lower() == ".safetensors":
        root, files = path.parent, [each.name for each in path.parent.glob(f"*{path.suffix}")]
    else:
        root, files = path.parent, split_parts(path.name)
    if missing := [root / name for name in files if is_gguf(name) and not (root / name).exists()]:
        raise LoadError(f"{missing[0]} is missing; a split model needs all {len(files)} parts")
    return Download(str(root), files)


def _choose_nearest(names: list[str], source: Source) -> list[str]:
    """A subfolder may hold quite another model, so it counts only if the folder has none."""
    with suppress(LoadError):
        if is_gguf((files := choose_files([n for n in names if "/" not in n], source))[0]):
            return files
    return choose_files(names, source)


def _names_beside(source: Source, root: Path) -> list[str]:
    return _names_in(root) if source.path.is_dir() else [each.name for each in root.glob("*")]


def _names_in(folder: Path) -> list[str]:
    """Two folders deep, as in `gguf/Q8_0/model.gguf`, and nothing that is hidden."""
    paths = (path for depth in (1, 2, 3) for path in folder.glob("/".join(["[!.]*"] * depth)))
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _plan(source: Source, refresh: bool) -> tuple[Download, bool]:
    """The files that a repo's source needs, and whether the hub said so or only its cache."""
    if refresh:
        _listing.cache_clear()
    listing = _listing(source.location)
    if not isinstance(listing, LoadError):
        commit, names = listing
        root = _cache_folder(source.location) / "snapshots" / commit
        return _download_of(root, names, source), True
    if refresh or not (cached := _cached(source)):
        raise listing
    return cached, False


def _download_of(root: Path, names: list[str], source: Source) -> Download:
    files, projectors = choose_files(names, source), list(filter(is_projector, names))
    # A repo is one model's, whatever its files are called.
    best = choose_projector(names, files[0]) or choose_projector(projectors, files[0])
    others = [name for name in projectors if name != best]
    if not is_gguf(files[0]):
        return Download(str(root), files)
    head = choose_head(names, files[0])
    return Download(str(root), files, [best, *others] if best else [], [head] if head else [])


# One load asks several times. It should see one revision, and wait for a silent hub once.
@ttl_cache(ttl=30)
def _listing(repo: str) -> tuple[str, list[str]] | LoadError:
    from huggingface_hub import model_info

    try:
        with _hub_errors(repo):
            info = model_info(repo, timeout=30)
    except LoadError as error:
        return error
    return str(info.sha), [file.rfilename for file in info.siblings or []]


def _cache_folder(repo: str) -> Path:
    from huggingface_hub import constants, file_download

    name = file_download.repo_folder_name(repo_id=repo, repo_type="model")
    return Path(constants.HF_HUB_CACHE, name).expanduser().resolve()


def _cached(source: Source) -> Download | None:
    """The newest whole copy that any program has left in the Hugging Face cache."""
    snapshots = _cache_folder(source.location).glob("snapshots/*")
    for root in sorted(snapshots, key=lambda path: -path.stat().st_mtime):
        with suppress(LoadError):
            download = _download_of(root, _names_in(root), source)
            if not is_gguf(download.files[0]):
                index = read_json(root / "model.safetensors.index.json", {})
                download.files += {*index.get("weight_map", {}).values()} - {*download.files}
            if download.is_whole:
                log.debug("the hub does not answer for %s, so %s is used", source, root)
                return download
    return None


def _download(repo: str, home: Path, root: Path, names: list[str]) -> None:
    from huggingface_hub import hf_hub_download

    for name in (name for name in names if not (root / name).exists()):
        with _hub_errors(repo):
            hf_hub_download(repo, name, revision=root.name, tqdm_class=meter("downloading", name))
            # Only now: if ours broke off, the file that turns up later is another program's.
            records.claim(repo, home, root / name)


def _size(repo: str, root: Path, name: str) -> int:
    if (root / name).exists():
        return (root / name).stat().st_size
    from huggingface_hub import hf_hub_download

    with _hub_errors(repo):
        return hf_hub_download(repo, name, revision=root.name, dry_run=True).file_size or 0


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise LoadError(f"{repo} is gated: accept its terms on the hub and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise LoadError(
            f"{repo} is neither on this disk nor on the hub; a private repo needs HF_TOKEN"
        ) from error
    except Exception as error:  # The hub client lets its HTTP library's own errors through.
        cause = one_line(error) or type(error).__name__
        raise LoadError(f"cannot download {repo}: {cause}") from error

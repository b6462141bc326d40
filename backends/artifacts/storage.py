"""Lists and deletes what Hearthgate has downloaded or converted, and nothing else."""

import glob
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from backends.artifacts import records
from backends.artifacts.projectors import is_projector
from backends.artifacts.sources import Source, is_gguf

# What a checkpoint is converted to when its source names no quantisation.
_DEFAULT_FORMATS = ("q8_0", "f16")


@dataclass(frozen=True, slots=True)
class StoredFile:
    path: Path
    size_bytes: int
    kind: Literal["download", "conversion"]


def conversion_stem(source: Source, quant: str, home: Path) -> Path:
    """Every conversion of `source` to `quant` has a name that starts so, and then a hyphen."""
    return home / "models" / f"{source.name}-{quant}-{digest(_origin(source))}"


def note_conversion(source: Source, quant: str, home: Path) -> None:
    """A folder has no record of a download that would tell whose conversion this is."""
    if source.is_local:
        note = Path(f"{conversion_stem(source, quant, home)}.source")
        note.write_bytes(os.fsencode(f"{_origin(source)}:{quant}"))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def stored_sources(home: Path) -> list[Source]:
    found = list(records.all_records(home).values())
    # A download that was refused or interrupted has claims and no record.
    finished = {source.location for source in found}
    found += [Source(repo) for repo in records.claimed_repos(home) if repo not in finished]
    notes = sorted(home.glob("models/*.source"))
    found += [Source.parse(os.fsdecode(note.read_bytes())) for note in notes]
    return [source for source in dict.fromkeys(found) if stored_files(source, home)]


def stored_files(source: Source, home: Path) -> list[StoredFile]:
    downloads, conversions = _downloads(source, home), _conversions(source, home)
    return [
        *(StoredFile(path, size, "download") for path, size in _sizes(downloads).items()),
        *(StoredFile(path, path.stat().st_size, "conversion") for path in conversions),
    ]


def free(source: Source, home: Path, keep: Iterable[Source] = ()) -> int:
    """Deletes the files of `source` that none of `keep` uses, and returns their size."""
    kept = list(keep)
    if any(_is_same(source, each) for each in kept):
        return 0
    used = {path for each in kept for path in (*_downloads(each, home), *_conversions(each, home))}
    # A source may also be a path to one of our files, or to their folder.
    named = {each.path.resolve() for each in kept if each.is_local}
    # Another quantisation's conversion is checked against the checkpoint at every load.
    others = _recorded_names(source, home, own=False)
    shared = {name for name in others if not is_gguf(name) or is_projector(name)}

    def is_unused(path: Path) -> bool:
        return path not in used and named.isdisjoint([path.resolve(), *path.parents])

    conversions = list(filter(is_unused, _conversions(source, home)))
    downloads = [p for p in _downloads(source, home) if is_unused(p) and _name(p) not in shared]
    freed = sum(_sizes(conversions).values()) + _delete_downloads(downloads)
    for path in conversions:
        path.unlink(missing_ok=True)
    for record, each in records.all_records(home).items():
        if _is_same(source, each):
            record.unlink(missing_ok=True)
    if not source.is_local:
        records.drop_old_claims(source.location, home)
    return freed


def _origin(source: Source) -> str:
    if not source.is_local:
        return source.location
    return str((source.path.parent if source.path.is_file() else source.path).resolve())


def _is_same(source: Source, other: Source) -> bool:
    return (source.location, source.quant) == (other.location, other.quant)


def _sizes(paths: list[Path]) -> dict[Path, int]:
    """A file that two revisions share counts once."""
    unique = {path.resolve(): path for path in paths}
    return {path: path.stat().st_size for path in unique.values()}


def _conversions(source: Source, home: Path) -> list[Path]:
    quants = [source.quant] if source.quant else _DEFAULT_FORMATS
    stems = [conversion_stem(source, quant, home) for quant in quants]
    # With the remains of a conversion that was killed.
    return [path for stem in stems for path in stem.parent.glob(f"{glob.escape(stem.name)}-*")]


def _downloads(source: Source, home: Path) -> list[Path]:
    """With its files of older revisions, and those of the repo that no source has a record of."""
    if source.is_local:
        return []
    others = _recorded_names(source, home, own=False) - _recorded_names(source, home, own=True)
    return [path for path in records.claimed(source.location, home) if _name(path) not in others]


def _recorded_names(source: Source, home: Path, *, own: bool) -> set[str]:
    """The files of `source`, or else those of its repo's other quantisations."""
    downloads = (
        records.read_record(record)
        for record, each in records.all_records(home).items()
        if each.location == source.location and _is_same(source, each) == own
    )
    return {name for d in downloads if d for name in (*d.files, *d.projectors, *d.heads)}


def _snapshot(path: Path) -> Path:
    """The cache keeps a file at `<cache>/models--*/snapshots/<commit>/<name>`."""
    return next(each for each in path.parents if each.match("models--*/snapshots/*"))


def _name(path: Path) -> str:
    return path.relative_to(_snapshot(path)).as_posix()


def _delete_downloads(paths: list[Path]) -> int:
    """Through the hub's client, which knows what else points to the same bytes."""
    from huggingface_hub import scan_cache_dir

    freed = 0
    for folder in {_snapshot(path).parents[2] for path in paths}:
        cache = scan_cache_dir(folder)
        files = (file for repo in cache.repos for each in repo.revisions for file in each.files)
        deletion = cache.delete_files(*(file for file in files if file.file_path in paths))
        deletion.execute()
        freed += deletion.expected_freed_size
    return freed

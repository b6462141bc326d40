"""What the home folder remembers of downloads, whose files lie in the Hugging Face cache."""

from pathlib import Path
from typing import Annotated
from urllib.parse import quote, unquote

import msgspec

from backends.artifacts.sources import Source
from backends.system.files import atomic


class Download(msgspec.Struct):
    """The files of one source, in one snapshot of its repo."""

    root: str
    files: Annotated[list[str], msgspec.Meta(min_length=1)]
    # That the repo offers for a GGUF model. The first is the best, and none need be here.
    projectors: list[str] = []
    # Likewise, the best of its draft heads.
    heads: list[str] = []

    @property
    def path(self) -> Path:
        """A checkpoint's folder, or a GGUF model's first file, whatever its name ends with."""
        is_checkpoint = "config.json" in self.files or self.files[0].endswith(".safetensors")
        return Path(self.root) if is_checkpoint else Path(self.root, self.files[0])

    @property
    def is_whole(self) -> bool:
        return all(Path(self.root, name).exists() for name in self.files)


def record_path(source: Source, home: Path) -> Path:
    name = f"{source.location}:{source.quant or ''}{'+bin' * source.pickles}{'+py' * source.code}"
    return home / "downloads" / f"{quote(name, safe='')}.json"


def all_records(home: Path) -> dict[Path, Source]:
    names = {path: unquote(path.stem) for path in sorted(home.glob("downloads/*.json"))}
    return {path: Source.parse(name.split("+")[0].rstrip(":")) for path, name in names.items()}


def read_record(record: Path) -> Download | None:
    """None if it is missing or damaged."""
    try:
        return msgspec.json.decode(record.read_bytes(), type=Download)
    except (FileNotFoundError, ValueError, msgspec.DecodeError):
        return None


def write_record(record: Path, download: Download) -> None:
    with atomic(record) as partial:
        partial.write_bytes(msgspec.json.encode(download))


def claim(repo: str, home: Path, file: Path) -> None:
    """Notes that `file` is our download: other programs share the cache."""
    path = _claims_path(repo, home)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="ascii") as claims:
        claims.write(quote(str(file)) + "\n")


def claimed(repo: str, home: Path) -> list[Path]:
    path = _claims_path(repo, home)
    lines = path.read_text("ascii", "replace").split() if path.exists() else []
    return [file for file in map(Path, dict.fromkeys(map(unquote, lines))) if file.is_file()]


def claimed_repos(home: Path) -> list[str]:
    return [unquote(path.stem) for path in sorted(home.glob("downloads/*.claims"))]


def drop_old_claims(repo: str, home: Path) -> None:
    """So that a file which we deleted is not ours again when another program fetches it."""
    files = claimed(repo, home)
    _claims_path(repo, home).unlink(missing_ok=True)
    for file in files:
        claim(repo, home, file)


def _claims_path(repo: str, home: Path) -> Path:
    return home / "downloads" / f"{quote(repo, safe='')}.claims"

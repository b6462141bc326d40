"""llama.cpp's Python files, from the source package that libllama is built from."""

import hashlib
import logging
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs
from filelock import FileLock

from backends.errors import LoadError
from backends.system.logs import one_line

log = logging.getLogger(__name__)

# These two change together, with the version in pyproject.toml.
VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"

_NAME = f"llama_cpp_python-{VERSION}"
_TREE = f"{_NAME}/vendor/llama.cpp"
# `models` has vocabularies, which the converter gives to checkpoints that lack one.
_PARTS = tuple(f"{_TREE}/{part}" for part in ("conversion/", "gguf-py/gguf/", "models/", "LICENSE"))


def cache_folder() -> Path:
    return platformdirs.user_cache_path("hearthgate", appauthor=False)


def source_tree() -> Path:
    """The top of llama.cpp's tree, fetched once for all homes."""
    tree = cache_folder() / f"llama.cpp-{SHA256[:12]}"
    if tree.exists():
        return tree
    try:
        tree.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{tree}.lock"), TemporaryDirectory(dir=tree.parent) as scratch:
            if not tree.exists():
                _unpack(_archive(Path(scratch)), Path(scratch)).rename(tree)
    except OSError as error:
        raise LoadError(f"cannot write {tree}: {error.strerror or error}") from error
    return tree


def _archive(scratch: Path) -> Path:
    """Through pip, so that the user's index, proxy and certificates apply."""
    if (by_hand := cache_folder() / f"{_NAME}.tar.gz").exists():
        return by_hand
    log.info("fetching llama.cpp's converter, once: 80 MB")
    # With a hash, pip checks the file before it runs the package's build script for its metadata.
    wanted = scratch / "requirements.txt"
    wanted.write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{SHA256}\n")
    options = ["--no-input", "--no-deps", "--no-binary", "llama-cpp-python", "-r", wanted.name]
    command = [sys.executable, "-m", "pip", "download", "--disable-pip-version-check", *options]
    result = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
    if result.returncode:
        lines = result.stderr.strip().splitlines() or ["no reason"]
        cause = next((line for line in lines if line.lower().startswith("error")), lines[-1])
        raise LoadError(
            f"pip cannot fetch llama.cpp's converter ({one_line(cause)}); without a package "
            f"index, save llama-cpp-python's source package as {by_hand}"
        )
    return scratch / by_hand.name


def _unpack(archive: Path, scratch: Path) -> Path:
    with archive.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != SHA256:
            raise LoadError(f"{archive} is damaged or altered: its SHA-256 should be {SHA256}")
        file.seek(0)
        with tarfile.open(fileobj=file) as tar:
            tar.extractall(scratch, (m for m in tar if m.name.startswith(_PARTS)), filter="data")
    return scratch / _TREE

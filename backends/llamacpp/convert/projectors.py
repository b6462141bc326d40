"""Converts a checkpoint's vision tower, with llama.cpp's converter, to a file beside the model."""

import logging
from pathlib import Path

from filelock import FileLock

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.sources import Source
from backends.errors import LoadError
from backends.llamacpp.convert.cache import conversion_path, failure_note
from backends.llamacpp.convert.formats import FLOAT_FORMATS, choose_format
from backends.llamacpp.convert.official.job import ConverterError, Job
from backends.llamacpp.convert.official.package import source_tree
from backends.llamacpp.inventory import is_whole
from backends.system.files import atomic

log = logging.getLogger(__name__)


def has_tower(folder: Path) -> bool:
    checkpoint = Checkpoint(folder)
    return bool(checkpoint.config.get("vision_config")) and not checkpoint.pooling


def converted_projector(
    folder: Path, source: Source, home: Path, *, convert: bool, retry: bool
) -> Path:
    """Unless it is to `convert`, the file may not be there yet."""
    target = conversion_path(folder, source, home).with_suffix(".mmproj.gguf")
    if is_whole(target):
        return target
    if (note := failure_note(target, source)).exists() and not retry:
        raise LoadError(f"{note.read_text('utf-8', 'replace')}, or `hearthgate pull` to try again")
    if convert:
        with FileLock(target.with_suffix(".lock")):
            try:
                if not is_whole(target):
                    log.info("converting the vision tower of %s, once", source.name)
                    write_projector(folder, target, source)
            except ConverterError as error:
                if error.is_lasting:
                    note.write_text(str(error), "utf-8", "replace")
                raise
    return target


def write_projector(folder: Path, output: Path, source: Source) -> None:
    """A tower is small, and suffers more from rounding, so it has at least 8 bits."""
    from backends.llamacpp.convert.official.running import run

    quant = choose_format(Checkpoint(folder), source.quant)
    try:
        with atomic(output) as partial:
            job = Job(
                tree=str(source_tree()),
                folder=str(folder),
                output=str(partial),
                name=f"the vision tower of {source.name}",
                number_format=quant if quant in FLOAT_FORMATS else "q8_0",
                trust_remote_code=source.code,
                embedder_architecture=None,
                metadata={},
                is_projector=True,
            )
            run(job)
    except OSError as error:
        raise LoadError(f"cannot write {output}: {error.strerror or error}") from error

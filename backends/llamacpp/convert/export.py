"""`hearthgate convert`: one conversion, to a file that the user names."""

import logging
from dataclasses import replace
from pathlib import Path

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.hub import describe, locate
from backends.errors import LoadError
from backends.llamacpp.convert.choice import official_architecture
from backends.llamacpp.convert.formats import choose_format
from backends.llamacpp.convert.projectors import has_tower, write_projector
from backends.llamacpp.convert.writer import convert
from backends.spec import ModelSpec

log = logging.getLogger(__name__)


def export(spec: ModelSpec, home: Path, quant: str | None, output: Path | None) -> Path:
    if output and output.is_dir():
        raise LoadError(f"{output} is a folder; name the .gguf file to write")
    source = spec.parsed_source
    # Without its quantisation, which would pick a GGUF file from a repo that has both formats.
    plain = replace(source, quant=None)
    if not (folder := describe(plain, home)):
        raise LoadError(f"{spec.source} is a GGUF model already, and can be served as it is")
    quant = choose_format(Checkpoint(folder), quant or source.quant)
    official_architecture(Checkpoint(folder))
    output = output or Path(f"{source.name}-{quant.upper()}.gguf")
    convert(Checkpoint(locate(plain, home)), output, quant, source.name, trusted=source.code)
    if has_tower(folder):
        projector = output.with_name(f"mmproj-{output.name}")
        try:
            write_projector(folder, projector, replace(source, quant=quant))
            log.info("wrote its vision tower to %s", projector)
        except LoadError as error:
            log.warning("%s will take no images: %s", output, error)
    return output

"""`hearthgate convert`: one conversion, to a file that the user names."""

from dataclasses import replace
from pathlib import Path

from backends.artifacts.checkpoint import Checkpoint
from backends.artifacts.hub import locate
from backends.errors import LoadError
from backends.llamacpp.convert.formats import choose_format
from backends.llamacpp.convert.writer import convert
from backends.spec import ModelSpec


def export(spec: ModelSpec, home: Path, quant: str | None, output: Path | None) -> Path:
    if output and output.is_dir():
        raise LoadError(f"{output} is a folder; name the .gguf file to write")
    source = spec.parsed_source
    # Without its quantisation, which would pick a GGUF file from a repo that has both formats.
    folder = locate(replace(source, quant=None), home)
    if not folder.is_dir():
        raise LoadError(f"{spec.source} is a GGUF model already, and can be served as it is")
    checkpoint = Checkpoint(folder)
    quant = choose_format(checkpoint, quant or source.quant)
    output = output or Path(f"{source.name}-{quant.upper()}.gguf")
    convert(checkpoint, output, quant, source.name)
    return output

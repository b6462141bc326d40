"""A short-lived process that reads a model's headers, which the gateway's own could not."""

import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import msgspec

from backends.artifacts.hub import find_local
from backends.base import ModelInfo
from backends.errors import LoadError
from backends.planning.survey import Survey
from backends.registry import claimant_names, claimant_of, loader_named
from backends.spec import ModelSpec
from backends.system.files import read_json
from backends.system.hardware import free_cuda_memory
from backends.system.logs import explain


def survey(spec: ModelSpec, home: Path) -> Survey | None:
    """None if its files are not here. Nothing is loaded, downloaded or converted."""
    if info := _of_claimant(spec, home):
        return Survey(info)
    if (path := find_local(spec.parsed_source, home)) is None:
        return None
    if path.is_dir() and _goes_to_torch(spec, path):
        from backends.pytorch import fitting

        return fitting.survey(spec, path)
    from backends.llamacpp import loader

    return loader.survey(spec, path, home)


def _of_claimant(spec: ModelSpec, home: Path) -> ModelInfo | None:
    folder = None
    # Its files may be of a kind that only it knows.
    with suppress(LoadError):
        folder = path if (path := find_local(spec.parsed_source, home)) and path.is_dir() else None
    name = claimant_of(spec, folder) if spec.backend == "auto" else spec.backend
    return loader_named(name).survey(spec, folder) if name in claimant_names() else None


def _goes_to_torch(spec: ModelSpec, folder: Path) -> bool:
    """As `auto` would choose, short of importing torch or trying a converter."""
    if spec.backend == "auto" and spec.only_on_torch:
        return True
    if spec.backend != "auto" or spec.parsed_source.quant:
        return spec.backend == "torch"
    is_asked_for = (spec.device, spec.dtype, spec.tensor_parallel) != ("auto", "auto", 1)
    stored = read_json(folder / "config.json").get("quantization_config") or {}
    cannot_convert = stored.get("quant_method") in ("awq", "bitsandbytes")
    return is_asked_for or cannot_convert or bool(find_spec("torch") and free_cuda_memory())


def main(fields: str, home: str) -> None:
    try:
        answer = survey(ModelSpec.model_validate_json(fields), Path(home))
    except Exception as error:
        sys.exit(explain(error))
    sys.stdout.buffer.write(msgspec.msgpack.encode(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])

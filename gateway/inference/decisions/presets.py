"""Example decisions for the console: our own, and those of the `preset_dir` setting."""

import logging
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import from_json

from backends.system.files import as_text
from gateway.errors import GatewayError, field_path
from gateway.inference.decisions.fields import read_fields
from schemas.decisions import Preset, PresetList, SkippedPreset

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("examples")
MAX_FILES = 200
MAX_BYTES = 2**20


def load_presets(folder: Path) -> PresetList:
    found = PresetList(data=[], skipped=[])
    files = _files(BUILT_IN)
    try:
        files += _files(folder) if folder.exists() else []
    except OSError as error:
        found.skipped.append(SkippedPreset(file="preset_dir", reason=_reason(error)))
    for path in files:
        try:
            if len(found.data) >= MAX_FILES:
                raise ValueError(f"only {MAX_FILES} presets are read")
            found.data.append(read_preset(path))
        except (GatewayError, OSError, ValueError) as error:
            name = path.name.encode(errors="replace").decode()
            found.skipped.append(SkippedPreset(file=name, reason=_reason(error)))
    for each in found.skipped:
        log.warning("skipping the preset %r: %s", each.file, each.reason)
    return found


def read_preset(path: Path) -> Preset:
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it must be a file of at most {MAX_BYTES // 2**20} MB")
    try:
        with path.open("rb") as data:
            fields = from_json(as_text(data).read(), allow_inf_nan=False)
    except UnicodeDecodeError:
        raise ValueError("it is not saved as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    preset = Preset.model_validate(
        {"name": path.stem} | fields if isinstance(fields, dict) else fields
    )
    read_fields(preset.schema_)
    return preset


def _files(folder: Path) -> list[Path]:
    names = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    return [path for path in names if path.suffix.lower() == ".json"]


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        if not problem["loc"]:
            return "it must be an object with `input` and `schema`"
        return f"`{field_path(problem['loc'])}`: {problem['msg']}"
    # An OSError's own text has the server's path in it.
    return str(error.strerror if isinstance(error, OSError) else error).removesuffix(".")

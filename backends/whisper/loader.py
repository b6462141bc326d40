"""The `whisper` backend's entry point. It imports the engine only to load a model."""

import glob
import logging
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from filelock import FileLock
from pydantic import Field, model_validator

from backends.artifacts.hub import describe, locate
from backends.artifacts.sources import Source
from backends.artifacts.storage import conversion_stem, digest, note_conversion
from backends.base import ModelInfo, Vocabulary
from backends.errors import LoadError
from backends.spec import ModelSpec
from backends.system.extras import require
from backends.system.files import atomic, read_json

if TYPE_CHECKING:
    from backends.engine.runtime import Engine

log = logging.getLogger(__name__)

# CTranslate2's name for each quantisation.
_TYPES = {"q8_0": "int8", "f16": "float16", "f32": "float32"}
# The files of a model that is in CTranslate2's format already.
_CONVERTED = ("model.bin", "tokenizer.json", "vocabulary.*", "*config.json")
# The English-only models have one token fewer.
_MULTILINGUAL_TOKENS = 51_865


class Settings(ModelSpec):
    beam_size: int = Field(5, ge=1, le=16)

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if (quant := self.parsed_source.quant) and quant not in _TYPES:
            raise ValueError(f"Whisper has no {quant.upper()}; choose Q8_0, F16 or F32")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise ValueError("`device` should be cpu, cuda or cuda:N")
        return self


def claims(spec: ModelSpec, folder: Path | None) -> bool:
    return _is_converted(spec.parsed_source) or _is_checkpoint(folder)


def survey(spec: Settings, folder: Path | None) -> ModelInfo:
    config = _config_in(folder)
    translates = config.get("vocab_size", _MULTILINGUAL_TOKENS) >= _MULTILINGUAL_TOKENS
    return ModelInfo(
        task="transcribe",
        other_tasks=frozenset({"translate"} if translates else ()),
        backend="whisper",
        architecture="whisper",
        parameters=0,
        size_bytes=0,
        quantization=(spec.parsed_source.quant or "q8_0").upper(),
        device="cpu" if spec.device == "auto" else spec.device,
        context=0,
        max_running=spec.max_running or 8,
        vocabulary=Vocabulary(size=0, longest_token=0),
    )


def fetch(spec: Settings, home: Path, *, refresh: bool = False) -> Path:
    """A folder in CTranslate2's format, or a zip file of one."""
    require("Whisper", "audio", "faster_whisper", "av")
    source = spec.parsed_source
    if _is_converted(source):
        return locate(replace(source, patterns=_CONVERTED), home, refresh=refresh)
    if not _is_checkpoint(describe(source, home, refresh=refresh)):
        raise LoadError(f"{spec.source} is not a Whisper model, as openai/whisper-base is")
    return _converted(locate(source, home, refresh=refresh), source, home)


def load(spec: Settings, home: Path) -> "Engine":
    path = fetch(spec, home)
    from backends.whisper.transcriber import open_engine

    compute_type = _TYPES[spec.parsed_source.quant or "q8_0"]
    return open_engine(path, survey(spec, None), compute_type, spec.threads, spec.beam_size)


def _is_checkpoint(folder: Path | None) -> bool:
    return _config_in(folder).get("model_type") == "whisper"


def _config_in(folder: Path | None) -> dict[str, Any]:
    config = read_json(folder / "config.json", {}) if folder else {}
    return config if isinstance(config, dict) else {}


def _is_converted(source: Source) -> bool:
    if source.is_local:
        # Other programs, and CTranslate2's other models, have a model.bin too.
        return (source.path / "model.bin").is_file() and "suppress_ids" in _config_in(source.path)
    return bool(re.search(r"faster-(distil-)?whisper|whisper.*-ct2", source.name.lower()))


def _converted(folder: Path, source: Source, home: Path) -> Path:
    quant = source.quant or "q8_0"
    stem = conversion_stem(source, quant, home)
    inputs = sorted([*folder.glob("*.json"), *folder.glob("*.safetensors")])
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in inputs]
    target = Path(f"{stem}-{digest(repr(stamps))}.zip")
    stem.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{stem}.lock"):
        if not target.exists():
            for stale in stem.parent.glob(f"{glob.escape(stem.name)}-*"):
                stale.unlink()
            log.info("converting %s for CTranslate2, once", source.name)
            with atomic(target) as partial:
                _convert(folder, partial, _TYPES[quant])
            note_conversion(source, quant, home)
    return target


def _convert(folder: Path, target: Path, weight_type: str) -> None:
    """In a process of its own, whose memory then goes back to the system."""
    program = [sys.executable, "-P", "-m", "backends.whisper.convert"]
    done = subprocess.run([*program, folder, target, weight_type], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or "perhaps for lack of memory"
        raise LoadError(f"its conversion failed: {cause}")

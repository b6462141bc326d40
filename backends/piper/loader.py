"""The `piper` backend's entry point. It imports the engine only to load a voice."""

import glob
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from backends.artifacts.hub import locate
from backends.artifacts.sources import Source, is_gguf
from backends.base import ModelInfo, Vocabulary
from backends.errors import LoadError
from backends.spec import ModelSpec
from backends.system.extras import require

if TYPE_CHECKING:
    from backends.engine.runtime import Engine

# By the repository's name, or by the voice's, as in en_US-ljspeech-medium.
_ON_THE_HUB = re.compile(
    r"piper[-_](voices|tts)|:[a-z]{2,3}_[a-z]{2}-.+-(x_low|low|medium|high)$", re.I
)


class Settings(ModelSpec):
    # From a name that callers use to VOICE, or to VOICE#SPEAKER where a voice has several.
    voices: dict[str, str] = {}  # noqa: RUF012


def claims(spec: ModelSpec, folder: Path | None) -> bool:
    """Not a language model that only has Piper in its name, or a voice beside it."""
    source = spec.parsed_source
    if not source.is_local:
        return folder is None and bool(_ON_THE_HUB.search(str(source)))
    voices = {each.name.lower() for each in source.path.glob("*.onnx.json")}
    if _is_file(source) or f"{source.quant}.onnx.json" in voices:
        return True
    return bool(voices) and folder is None and not _has_gguf(source.path)


def survey(spec: Settings, folder: Path | None) -> ModelInfo:
    return ModelInfo(
        task="speak",
        backend="piper",
        architecture="vits",
        parameters=0,
        size_bytes=0,
        quantization="F32",
        device="cpu",
        context=0,
        max_running=spec.max_running or 8,
        vocabulary=Vocabulary(size=0, longest_token=0),
    )


def fetch(spec: Settings, home: Path, *, refresh: bool = False) -> Path:
    return _fetch_all(spec, home, refresh)[""]


def load(spec: Settings, home: Path) -> "Engine":
    files = _fetch_all(spec, home, False)
    from backends.piper.speaker import open_engine

    return open_engine(files, spec.voices, survey(spec, None), spec.threads, home)


def _fetch_all(spec: Settings, home: Path, refresh: bool) -> dict[str, Path]:
    """The file of each voice that the settings name, and under "" that of the source's own."""
    require("Piper", "audio", "piper", "av")
    source = spec.parsed_source
    own = source.path.stem if _is_file(source) else source.quant
    if not own:
        example = f"{source.location}:en_US-ljspeech-medium"
        raise LoadError(f"{source.location} is a collection of voices; name one, as in {example}")
    location = str(source.path.parent.absolute()) if _is_file(source) else source.location
    names = {"": own} | {
        (name := each.partition("#")[0]): name or own for each in spec.voices.values()
    }
    return {
        key: _fetch_voice(Source(location, name.lower()), home, refresh)
        for key, name in names.items()
    }


def _fetch_voice(source: Source, home: Path, refresh: bool) -> Path:
    model = f"{glob.escape(source.quant or '')}.onnx"
    return locate(replace(source, patterns=(model, f"{model}.json")), home, refresh=refresh)


def _is_file(source: Source) -> bool:
    return source.is_local and source.path.suffix.lower() == ".onnx"


def _has_gguf(folder: Path) -> bool:
    return any(is_gguf(each.name) for each in folder.rglob("*"))

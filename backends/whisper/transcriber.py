"""Transcribes a recording a window at a time, so that other recordings can come between."""

import logging
import math
import zipfile
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
from faster_whisper import WhisperModel
from faster_whisper.audio import pad_or_trim
from faster_whisper.transcribe import restore_speech_timestamps

from backends.audio import Heard, Recording, Segment, Transcribe, Word
from backends.base import ModelInfo
from backends.engine.audio.decoding import Samples, decode, measure
from backends.engine.stepwise import Reporter, StepwiseEngine
from backends.errors import LoadError
from backends.system.hardware import usable_cores
from backends.whisper.languages import NAMES, code_of
from backends.whisper.windows import RATE, Window, windows

# At 0, a window that comes out as a loop or as nonsense is tried again at each of the others.
# Whisper's authors take six temperatures and five samples, which other requests would wait for.
_TEMPERATURES, _SAMPLES = (0.0, 0.4, 0.8), 2
# A segment that needed more is too doubtful to lead the next window.
_TRUSTED_TEMPERATURE = 0.5


class _Model(WhisperModel):  # type: ignore[misc]
    """Finding the language and then transcribing would run the encoder twice on one window."""

    # For the next call only.
    _kept: tuple[Samples, Any] | None = None

    def encode(self, features: Samples) -> Any:
        kept, self._kept = self._kept, None
        return kept[1] if kept and np.array_equal(kept[0], features) else super().encode(features)

    def likeliest_language(self, speech: Samples, among: list[str]) -> str:
        if len(among) == 1:
            return among[0]
        features = pad_or_trim(self.feature_extractor(speech)[:, :-1])
        self._kept = features, self.encode(features)
        [ranked] = self.model.detect_language(self._kept[1])
        return next(code for token, _ in ranked if (code := str(token[2:-2])) in among)


class Transcriber:
    def __init__(self, model: _Model, beam_size: int) -> None:
        self._model, self._beam_size = model, beam_size
        ids = model.hf_tokenizer.token_to_id
        self._languages = [code for code in model.supported_languages if ids(f"<|{code}|>")]

    def measure(self, request: Recording, reporter: Reporter) -> Generator[None, None, None]:
        reporter.send(heard=Heard((yield from measure(request))))

    def transcribe(self, request: Transcribe, reporter: Reporter) -> Generator[None, None, None]:
        among = [code_of(each, self._languages) for each in request.languages] or self._languages
        seconds, language, last_said = (yield from measure(request.recording)), "", ""
        for window in windows(decode(request.recording, seconds, RATE)):
            yield
            segments = []
            if len(window.speech):
                language = language or self._model.likeliest_language(window.speech, among)
                segments = self._read(window, request, language, last_said)
            is_trusted = segments and segments[-1].temperature <= _TRUSTED_TEMPERATURE
            last_said = segments[-1].text if is_trusted else ""
            # No more is billed than was measured, since that is what a key has reserved.
            reporter.usage.audio_seconds = math.ceil(min(window.end / RATE, seconds))
            reporter.send(heard=Heard(window.end / RATE, NAMES.get(language, ""), segments))

    def _read(
        self, window: Window, request: Transcribe, language: str, last_said: str
    ) -> list[Segment]:
        # The caller's text must not spell one of Whisper's control tokens.
        prompt = (request.prompt + last_said).replace("<|", "< |").strip()
        found, _ = self._model.transcribe(
            window.speech,
            language,
            "translate" if request.translate else "transcribe",
            beam_size=self._beam_size,
            best_of=_SAMPLES,
            temperature=request.temperature or _TEMPERATURES,
            initial_prompt=prompt or None,
            word_timestamps=request.times_words,
        )
        return [_segment(s, window) for s in restore_speech_timestamps(found, window.spans, RATE)]


def _segment(found: Any, window: Window) -> Segment:
    def within(seconds: float) -> float:
        """Whisper's times can run on into the silence that pads a window."""
        return round(min(float(seconds), window.spans[-1]["end"] / RATE), 2)

    return Segment(
        start=within(found.start),
        end=within(found.end),
        text=found.text,
        words=[Word(w.word.strip(), within(w.start), within(w.end)) for w in found.words or []],
        # In hundredths of a second.
        seek=window.spans[0]["start"] * 100 // RATE + found.seek,
        tokens=found.tokens,
        temperature=found.temperature,
        avg_logprob=found.avg_logprob,
        compression_ratio=found.compression_ratio,
        no_speech_prob=found.no_speech_prob,
    )


def open_engine(
    path: Path, info: ModelInfo, compute_type: str, threads: int | None, beam_size: int
) -> StepwiseEngine:
    # It logs a line for each window.
    logging.getLogger("faster_whisper").setLevel(logging.WARNING)
    files = _read_files(path)
    size = len(files["model.bin"])
    device, _, index = info.device.partition(":")
    if compute_type not in ctranslate2.get_supported_compute_types(device, int(index or 0)):
        compute_type = "float32"
    threads = threads or usable_cores()
    model = _Model(path.name, device, int(index or 0), compute_type, threads, files=files)
    # A model that cannot run should fail now, and the first request should not be slow.
    next(windows(iter([np.zeros(RATE, np.float32)])))
    model.encode(pad_or_trim(model.feature_extractor(np.zeros(RATE, np.float32))))
    transcriber = Transcriber(model, beam_size)
    return StepwiseEngine(
        replace(
            info,
            size_bytes=size,
            other_tasks=info.other_tasks if model.model.is_multilingual else frozenset(),
        ),
        {Recording: transcriber.measure, Transcribe: transcriber.transcribe},
    )


def _read_files(path: Path) -> dict[str, bytes]:
    try:
        root = path if path.is_dir() else zipfile.Path(path)
        files = {each.name: each.read_bytes() for each in root.iterdir() if each.is_file()}
    except zipfile.BadZipFile as error:
        raise LoadError(f"{path} is damaged; delete it, and it is made again") from error
    if "tokenizer.json" not in files:
        # faster-whisper would download one, which may be another model's.
        raise LoadError(f"{path} has no tokenizer.json; copy the original model's there")
    return files

"""Speaks a text a sentence at a time, so that its start is heard at once."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from piper import PiperConfig, PiperVoice, SynthesisConfig

from backends.audio import Speak
from backends.base import ModelInfo
from backends.engine.audio.decoding import Samples
from backends.engine.audio.encoding import SoundWriter
from backends.engine.stepwise import Reporter, StepwiseEngine
from backends.errors import LoadError, RequestError
from backends.piper.sentences import as_plain_text, passages, shortened
from backends.system.files import read_json
from backends.system.hardware import usable_cores

# In phonemes, of which about 17 are a second of speech. Time and memory grow with a piece's length.
_FIRST_PIECE, _LONGEST_PIECE = 120, 300
_PAUSE_SECONDS = 0.2
# Below 1, since resampling and encoding overshoot.
_PEAK = 0.9


class Voice(NamedTuple):
    model: PiperVoice
    speaker: int | None = None

    def pieces(self, text: str, *, is_start: bool) -> Iterator[tuple[list[str], bool]]:
        """The phonemes of each, and whether it ends a sentence."""
        for sentence in filter(None, self.model.phonemize(as_plain_text(text))):
            first = _FIRST_PIECE if is_start else _LONGEST_PIECE
            *parts, last = shortened(sentence, first, _LONGEST_PIECE)
            yield from [*((part, False) for part in parts), (last, True)]
            is_start = False

    def say(self, phonemes: list[str]) -> Samples:
        ids, config = self.model.phonemes_to_ids(phonemes), SynthesisConfig(self.speaker)
        samples = np.asarray(self.model.phoneme_ids_to_audio(ids, config), np.float32).ravel()
        # Voices differ much in loudness. What is nearly silent has to stay so.
        return samples * np.float32(_PEAK / max(0.1, np.abs(samples).max()))


class Speaker:
    def __init__(self, voices: dict[str, Voice]) -> None:
        self._voices = voices

    def speak(self, request: Speak, reporter: Reporter) -> Generator[None, None, None]:
        if (voice := self._voices.get(request.voice)) is None:
            raise RequestError(f"this model has no voice {request.voice!r}")
        rate, is_start = voice.model.config.sample_rate, True
        writer = SoundWriter(request.format, rate, request.speed)
        pause = np.zeros(int(_PAUSE_SECONDS * rate), np.float32)
        for passage in passages(request.text):
            yield
            reporter.usage.characters += len(passage)
            for phonemes, ends_sentence in voice.pieces(passage, is_start=is_start):
                yield
                # Piper starts at once, and decoders and loudspeakers lose the first moment.
                parts = [pause[: len(pause) // 2]] * is_start + [voice.say(phonemes)]
                reporter.send(sound=writer.write(np.concatenate(parts + [pause] * ends_sentence)))
                is_start = False
        # A text with nothing to say still makes a file that plays.
        reporter.send(sound=(writer.write(pause) if is_start else b"") + writer.close())


def open_engine(
    files: dict[str, Path], names: dict[str, str], info: ModelInfo, threads: int | None, home: Path
) -> StepwiseEngine:
    """`files` has each VOICE that `names` leads to, and under "" the usual one."""
    models = {path: _open(path, threads or usable_cores(), home) for path in set(files.values())}
    voices = {path.stem: Voice(models[path]) for path in files.values()}
    usual = models[files[""]]
    voices |= {name: Voice(usual, id_) for name, id_ in usual.config.speaker_id_map.items()}
    for name, meaning in names.items():
        file, _, speaker = meaning.partition("#")
        speakers = (model := models[files[file]]).config.speaker_id_map
        if speaker and speaker not in speakers:
            raise LoadError(f"`voices.{name}`: {files[file].stem} has no speaker {speaker!r}")
        voices[name] = Voice(model, speakers.get(speaker))
    size = sum(path.stat().st_size for path in models)
    info = replace(info, size_bytes=size, voices=tuple(voices))
    return StepwiseEngine(info, {Speak: Speaker(voices).speak})


def _open(path: Path, threads: int, home: Path) -> PiperVoice:
    config = PiperConfig.from_dict(read_json(path.with_name(f"{path.name}.json")))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads would spin while they wait, on cores that a language model is using.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    voice = Voice(PiperVoice(session, config, download_dir=home))
    # A voice that cannot run should fail now, and the first request should not be slow.
    for phonemes, _ in voice.pieces("1", is_start=True):
        voice.say(phonemes)
    return voice.model

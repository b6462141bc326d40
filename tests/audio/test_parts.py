"""Sound files, sentences and turns, in process and without a model."""

import io
import re
import wave

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends import auto
from backends.audio import Recording, Speak
from backends.base import Tokenize
from backends.engine.audio.decoding import decode, measure
from backends.engine.audio.encoding import SoundWriter
from backends.engine.stepwise import StepwiseEngine
from backends.errors import LoadError, RequestError
from backends.piper.sentences import as_plain_text, passages, shortened
from backends.registry import claimant_of
from backends.spec import ModelSpec
from backends.system import extras
from backends.whisper.languages import NAMES, code_of
from tests.support.audio import samples_of, written
from tests.support.server import ROOT

TONE = (0.5 * np.sin(np.arange(32_000) * 2 * np.pi * 440 / 16_000)).astype(np.float32)


def read(data, most_seconds=60):
    recording = Recording("", most_seconds, data=data)
    steps = measure(recording)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value, np.concatenate([*decode(recording, end.value, 16_000)])


def frequency(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * 16_000 / len(samples)


@pytest.mark.parametrize(
    "kind",
    [
        ("wav", "pcm_s24le", 96_000, "stereo"),
        ("wav", "pcm_mulaw", 8000, "mono"),
        ("wav", "pcm_s16le", 16_000, "5.1", True),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("ipod", "aac", 44_100, "stereo"),
        ("ogg", "libopus", 48_000, "mono"),
        ("flac", "flac", 22_050, "stereo"),
        ("webm", "libopus", 48_000, "mono", True),
    ],
    ids=lambda kind: f"{kind[0]}-{kind[1]}",
)
def test_a_file_gives_its_sound_and_its_length(kind):
    data = written(TONE, *kind)
    assert kind[0] != "webm" or av.open(io.BytesIO(data)).duration is None
    seconds, samples = read(data)
    assert [seconds, len(samples) / 16_000] == pytest.approx([2, 2], abs=0.1)
    assert frequency(samples) == pytest.approx(440, abs=2)
    with pytest.raises(RequestError, match="longer than 1 seconds"):
        read(data, most_seconds=1)


def test_a_part_of_a_long_broadcast_has_its_own_length():
    with av.open(target := io.BytesIO(), "w", "ogg") as part:
        whole = av.open(io.BytesIO(written(TONE, "ogg", "libopus", 48_000)))
        stream = part.add_stream_from_template(whole.streams.audio[0])
        for packet in (each for each in whole.demux() if each.size):
            packet.pts = packet.dts = packet.pts + 48_000 * 20_000
            packet.stream = stream
            part.mux(packet)
    assert read(target.getvalue())[0] == pytest.approx(2, abs=0.1)


def test_a_header_alone_is_refused():
    with pytest.raises(RequestError, match="no sound"):
        read(written(TONE)[: -2 * len(TONE)])


def test_a_recording_that_was_cut_off_or_joined_is_read():
    assert len(read(written(TONE, "webm", "libopus", 48_000, live=True)[:-1000])[1]) > 24_000
    joined = written(TONE, "adts", "aac", 44_100, "stereo") + written(TONE, "adts", "aac", 48_000)
    assert len(read(joined)[1]) / 16_000 == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Dear diary",
        "ffconcat version 1.0\nfile tone.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{path}\n#EXT-X-ENDLIST\n",
    ],
)
def test_what_is_not_audio_is_refused_and_a_playlist_opens_nothing(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "tone.mp3").write_bytes(written(TONE, "mp3", "libmp3lame"))
    with pytest.raises(RequestError, match="not audio"):
        read(text.format(path=path).encode())


@pytest.mark.parametrize(
    ("form", "speed"), [("mp3", 1), ("opus", 0.25), ("aac", 4), ("flac", 1.5), ("wav", 1)]
)
def test_a_written_file_starts_before_its_end_and_keeps_its_pitch(form, speed):
    writer = SoundWriter(form, 16_000, speed)
    first, rest = writer.write(TONE), writer.write(TONE) + writer.close()
    assert len(samples_of(first)) / 16_000 == pytest.approx(2 / speed, abs=0.2 + 0.1 / speed)
    samples = samples_of(first + rest)
    assert len(samples) / 16_000 == pytest.approx(4 / speed, rel=0.1)
    assert frequency(samples) == pytest.approx(440, abs=3)


def test_pcm_is_a_wav_file_without_its_header():
    wav, pcm = (
        (w := SoundWriter(form, 16_000, 1)).write(TONE) + w.close() for form in ("wav", "pcm")
    )
    with wave.open(io.BytesIO(wav)) as file:
        assert file.getparams()[:3] == (1, 2, 24_000)
    assert wav[44:] == pcm


@settings(max_examples=30)
@given(st.text("ab .,。\n\r", max_size=60), st.integers(1, 60))
def test_passages_are_short_and_lose_nothing(text, times):
    parts = list(passages(text * times))
    assert "".join(parts) == text * times
    assert max(map(len, parts)) <= 600


def test_a_long_sentence_is_cut_at_its_best_mark():
    parts = shortened("It costs 1,000, or 3.14 a day and more", 22, 40)
    assert list(parts) == ["It costs 1,000,", " or 3.14 a day and more"]
    assert as_plain_text("[[[a]]\0b") == "[ [ [a]] b"


def test_a_language_goes_by_any_of_its_names():
    given = ["de", " DE-ch", "German", "fil", "pt_BR"]
    assert [code_of(each, NAMES) for each in given] == ["de", "de", "de", "tl", "pt"]
    with pytest.raises(RequestError, match="knows en"):
        code_of("de", ["en"])


def spelling(request, reporter):
    for letter in request.text:
        yield
        reporter.usage.characters += 1
        reporter.send(sound=letter.encode("ascii"))


def test_owners_take_turns_and_a_newcomer_goes_next():
    engine, said = StepwiseEngine(None, {Speak: spelling}), []

    def step(times):
        said.extend(event.sound.decode() for _ in range(times) for event in engine.step())

    engine.add(1, Speak("aaaaaa", "", owner="one"), 0)
    step(1)
    engine.add(2, Speak("b", "", owner="one"), 0)
    step(2)
    engine.add(3, Speak("cc", "", owner="one"), 0)
    engine.add(4, Speak("XXX", "", owner="two"), 0)
    step(6)
    assert "".join(said) == "abaXcXaXc"
    [last] = engine.cancel(1)
    assert (last.done, last.usage.characters, engine.busy) == (True, 3, False)


def test_a_failure_ends_only_its_own_request():
    engine = StepwiseEngine(None, {Speak: spelling})
    for job, request in enumerate([Speak("é", ""), Tokenize(["a"], False), Speak("a", "")]):
        engine.add(job, request, 0)
    ends = [event for _ in range(3) for event in engine.step() if event.done]
    faults = [each.error and each.fault for each in ends]
    assert (faults, engine.busy) == (["backend", "request", None], False)


def test_the_documented_plug_in_speaks():
    page, module = (ROOT / "docs" / "plugins.md").read_text(), {}
    exec(re.search(r"each character:\n\n```python\n(.*?)```", page, re.DOTALL)[1], module)
    engine, events = module["load"](None, None), []
    engine.add(1, Speak("abc", "beep", format="wav"), 0)
    while engine.busy:
        events += engine.step()
    assert len(samples_of(b"".join(each.sound for each in events))) == pytest.approx(4800, abs=50)
    assert events[-1].usage.characters == 3


@pytest.mark.parametrize("source", ["whisper", "voice.onnx"])
def test_a_missing_extra_is_named(source, tmp_path, monkeypatch):
    (folder := tmp_path / "whisper").mkdir()
    (folder / "config.json").write_text('{"model_type": "whisper"}')
    (folder / "model.safetensors").touch()
    (tmp_path / "voice.onnx").touch()
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(LoadError, match=r'EXTRAS=audio` or `pip install "\.\[audio\]"'):
        auto.load(ModelSpec(source=str(tmp_path / source)), tmp_path)


@pytest.mark.parametrize(
    ("source", "backend"),
    [
        ("rhasspy/piper-voices", "piper"),
        ("someone/voices:de_DE-thorsten-high", "piper"),
        ("someone/Sandpiper-7B-GGUF", None),
        ("someone/Piper-3B:Q4_K_M", None),
        ("Systran/faster-whisper-small", "whisper"),
    ],
)
def test_a_repository_is_claimed_only_if_it_is_for_speech(source, backend):
    assert claimant_of(ModelSpec(source=source), None) == backend


def test_a_model_stays_with_its_backend_whatever_lies_beside_it(tmp_path):
    def claimant(suffix="", folder=None):
        return claimant_of(ModelSpec(source=f"{tmp_path}{suffix}"), folder)

    for name in ("model.bin", "Amy.onnx", "Amy.onnx.json"):
        (tmp_path / name).touch()
    assert claimant() == "piper"
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert claimant(folder=tmp_path) is None
    (tmp_path / "chat.gguf").touch()
    assert (claimant(), claimant(":amy")) == (None, "piper")

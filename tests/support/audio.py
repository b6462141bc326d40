"""Sound files as people have them."""

import io
import re

import av
import numpy as np

WHISPER = "openai/whisper-tiny"
VOICE = "rhasspy/piper-voices:en_US-ljspeech-medium"
SENTENCE = "Please open the window, and turn off the kitchen light."
MODELS = f"""
[server]
max_audio_mb = 5
max_audio_seconds = 4000

[models.ear]
source = "{WHISPER}"
threads = 1

[models.mouth]
source = "{{steady}}"
threads = 1

[models.choir]
source = "{VOICE}"
backend = "piper"
preload = false
threads = 1
voices = {{{{ onyx = "en_US-john-medium" }}}}
"""


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def words(text):
    return re.findall(r"[a-z]+", text.lower())


def samples_of(data, rate=16_000):
    resampler = av.AudioResampler("flt", "mono", rate)
    with av.open(io.BytesIO(data)) as file:
        frames = [each for frame in file.decode(audio=0) for each in resampler.resample(frame)]
    return np.concatenate([each.to_ndarray()[0] for each in frames])


def silence(seconds):
    return np.zeros(int(seconds * 16_000), np.float32)


def written(samples, container="wav", codec="pcm_s16le", rate=16_000, layout="mono", live=False):
    """`samples` are at 16 kHz. A `live` file, like a browser's, has no length in its header."""
    target = _Pipe() if live else io.BytesIO()
    with av.open(target, "w", container) as file:
        stream = file.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "flt", "mono")
        frame.sample_rate, frame.pts = 16_000, 0
        file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return target.getvalue()


def pitch(samples):
    """In hertz: the median over the loud moments, by autocorrelation."""
    frames = samples[: len(samples) // 800 * 800].reshape(-1, 800)
    loud = frames[frames.std(axis=1) > samples.std()]
    lags = [40 + np.correlate(each, each, "full")[839:1030].argmax() for each in loud]
    return 16_000 / np.median(lags)

"""Writes a sound file whose start can be sent before its end is known."""

from contextlib import suppress
from fractions import Fraction
from typing import Any, cast

import av

from backends.audio import SoundFormat
from backends.engine.audio.decoding import Samples

# OpenAI's. A player of `pcm` has to know it.
RATE = 24_000
# The container and the codec.
_FORMATS: dict[SoundFormat, tuple[str, str]] = {
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "flac": ("flac", "flac"),
    "wav": ("wav", "pcm_s16le"),
    "pcm": ("s16le", "pcm_s16le"),
}
# No tags, which simple players of WAV do not expect, and nothing held back for long.
_OPTIONS = {"fflags": "+bitexact", "flush_packets": "1", "page_duration": "100000"}
_BITS_PER_SECOND = 64_000
# A change of pace holds a frame back until the next has come.
_FRAME_SAMPLES = 512


class _Pipe:
    """It cannot seek, so FFmpeg does not try to go back to the header."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def write(self, data: bytes) -> int:
        self.parts.append(bytes(data))
        return len(data)


class SoundWriter:
    def __init__(self, form: SoundFormat, rate: int, speed: float) -> None:
        """`rate` is that of the samples to come. `speed` changes their pace, and not the pitch."""
        container, codec = _FORMATS[form]
        self._pipe, self._rate, self._written = _Pipe(), rate, 0
        self._file = av.open(cast(Any, self._pipe), "w", container, container_options=_OPTIONS)
        self._stream = cast(av.AudioStream, self._file.add_stream(codec, RATE, layout="mono"))
        self._stream.bit_rate = _BITS_PER_SECOND
        self._graph = graph = av.filter.Graph()
        source = graph.add_abuffer(None, rate, "flt", "mono", None, None, Fraction(1, rate))
        # One filter cannot go below a half, and skips sound above two.
        paces = [graph.add("atempo", str(speed**0.5)) for _ in range(2 * (speed != 1))]
        graph.link_nodes(source, *paces, graph.add("abuffersink")).configure()

    def write(self, samples: Samples) -> bytes:
        """Returns the next part of the file."""
        for at in range(0, len(samples), _FRAME_SAMPLES):
            frame = av.AudioFrame.from_ndarray(
                samples[None, at : at + _FRAME_SAMPLES], "flt", "mono"
            )
            frame.sample_rate, frame.pts = self._rate, self._written + at
            self._encode(frame)
        self._written += len(samples)
        return self._take()

    def close(self) -> bytes:
        """Returns the last part."""
        self._encode(None)
        self._file.mux(self._stream.encode(None))
        self._file.close()
        return self._take()

    def _encode(self, frame: av.AudioFrame | None) -> None:
        self._graph.push(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                self._file.mux(self._stream.encode(cast(av.AudioFrame, self._graph.pull())))

    def _take(self) -> bytes:
        parts, self._pipe.parts = self._pipe.parts, []
        return b"".join(parts)

"""Reads a caller's recording, a little at a time, from its own bytes alone."""

import io
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from backends.audio import Recording
from backends.errors import RequestError

Samples = NDArray[np.float32]

_NOT_AUDIO = "the file is damaged, or is not audio such as wav, mp3, m4a, ogg, flac or webm"
# FFmpeg also knows playlists and scripts, which name other files and addresses. None of these
# formats is one, and no protocol is allowed by which it could open anything.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,au,caf,mp3,aac,mov,ogg,flac,matroska,mpeg,mpegts,asf,avi,amr",
    "protocol_whitelist": "none",
}
# Telephones have 8,000 and studios up to 384,000. Far lower rates would grow huge when resampled.
_RATES = range(1000, 768_001)
_PACKETS_AT_ONCE = 500


def measure(recording: Recording) -> Generator[None, None, float]:
    """Returns its seconds, by its packets: a browser writes no length, and a header can be wrong.

    It yields now and then, so that other work can come between.
    """
    total, first, seconds = 0.0, None, 0.0
    with _opened(recording) as stream:
        unit = float(stream.time_base or 0)
        # FFmpeg may have guessed from the first packets' size, or from an Ogg's last timestamp,
        # which in a part of a broadcast counts from that broadcast's start.
        if stream.container.format.name not in ("mp3", "aac", "ogg"):
            _check_length((stream.duration or 0) * unit, recording)
        for count, packet in enumerate(_packets(stream), 1):
            length = (packet.duration or 0) * unit or sum(map(_seconds_of, _frames(packet)))
            total += length
            if packet.pts is not None:
                first = packet.pts if first is None else first
                # WebM rounds each duration down to a millisecond.
                seconds = max(seconds, (packet.pts - first) * unit + length)
            _check_length(seconds := max(seconds, total), recording)
            if count % _PACKETS_AT_ONCE == 0:
                yield
    if not seconds:
        raise RequestError("the file has no sound in it")
    return seconds


def decode(recording: Recording, seconds: float, rate: int) -> Iterator[Samples]:
    """In one channel, at `rate`. `seconds` is what `measure` gave."""
    decoded, resampler, shape = 0.0, None, None
    with _opened(recording) as stream:
        for frame in (frame for packet in _packets(stream) for frame in _frames(packet)):
            if (decoded := decoded + _seconds_of(frame)) > 1.1 * seconds + 1:
                raise RequestError("the file holds more sound than its timestamps say")
            # Files that were joined end to end may change their rate on the way.
            if shape != (shape := (frame.format.name, frame.layout.name, frame.sample_rate)):
                yield from _resampled(resampler, None)
                resampler = av.AudioResampler("flt", "mono", rate)
            frame.pts = None
            yield from _resampled(resampler, frame)
        yield from _resampled(resampler, None)
    if not decoded:
        raise RequestError("the file is damaged, and none of its sound can be read")


def _check_length(seconds: float, recording: Recording) -> None:
    if seconds > recording.most_seconds:
        limit = f"{recording.most_seconds:,} seconds (`max_audio_seconds`)"
        raise RequestError(f"the recording is longer than {limit}; split it")


@contextmanager
def _opened(recording: Recording) -> Iterator[av.AudioStream]:
    file = Path(recording.path).open("rb") if recording.data is None else io.BytesIO(recording.data)  # noqa: SIM115
    try:
        with (
            file,
            av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio:
                raise RequestError("the file has no sound track")
            yield container.streams.audio[0]
    except (av.FFmpegError, OSError, ValueError) as error:
        raise RequestError(_NOT_AUDIO) from error


def _packets(stream: av.AudioStream) -> Iterator["av.Packet[av.AudioStream]"]:
    assert isinstance(stream.container, av.container.InputContainer)
    return stream.container.demux(stream)


def _frames(packet: "av.Packet[av.AudioStream]") -> list[av.AudioFrame]:
    """A damaged packet, as at the end of a recording that was cut off, is skipped."""
    try:
        return packet.decode()
    except av.InvalidDataError:
        return []


def _seconds_of(frame: av.AudioFrame) -> float:
    if frame.sample_rate not in _RATES:
        raise RequestError(
            f"the file has {frame.sample_rate} samples a second, as no recording has"
        )
    return frame.samples / frame.sample_rate


def _resampled(resampler: av.AudioResampler | None, frame: av.AudioFrame | None) -> list[Samples]:
    """None for a frame gives what is left."""
    frames = resampler.resample(frame) if resampler else []
    return [np.nan_to_num(each.to_ndarray()[0]).astype(np.float32) for each in frames]

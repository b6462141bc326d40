"""Cuts a recording at its pauses, into windows that Whisper reads in one pass."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from faster_whisper.vad import VadOptions, get_speech_timestamps

from backends.engine.audio.decoding import Samples

RATE = 16_000
_LONGEST = 30 * RATE
# A window ends at a pause only if that is at least this far in.
_SHORTEST = 5 * RATE
# Kept on both sides of speech, and between two stretches that are this close.
_MARGIN, _KEPT_PAUSE = RATE * 2 // 5, 2 * RATE
_PAUSES = VadOptions(min_silence_duration_ms=150, speech_pad_ms=0)
_FRAME = RATE // 10


class Window(NamedTuple):
    # Without its silences, in which Whisper would invent text. It may be empty.
    speech: Samples
    # The "start" and "end" of each stretch of that. These and `end` are samples of the recording.
    spans: list[dict[str, int]]
    end: int


def windows(pieces: Iterator[Samples]) -> Iterator[Window]:
    """Little more than one window is in memory at a time."""
    held, size, offset = list[Samples](), 0, 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        while size > _LONGEST:
            samples = np.concatenate(held)
            yield (window := _window(samples[:_LONGEST], offset, is_last=False))
            held, offset = [samples[window.end - offset :]], window.end
            size = len(held[0])
    if size:
        yield _window(np.concatenate(held), offset, is_last=True)


def _window(samples: Samples, offset: int, *, is_last: bool) -> Window:
    spoken = [(each["start"], each["end"]) for each in get_speech_timestamps(samples, _PAUSES)]
    cut = len(samples) if is_last else _cut(samples, spoken)
    spans: list[list[int]] = []
    for start, end in (span for span in spoken if span[0] < cut):
        if not spans or start - spans[-1][1] > _KEPT_PAUSE:
            spans.append([max(0, start - _MARGIN), 0])
        spans[-1][1] = min(cut, end + _MARGIN)
    speech = np.concatenate([samples[:0], *(samples[start:end] for start, end in spans)])
    return Window(
        speech, [{"start": offset + a, "end": offset + b} for a, b in spans], offset + cut
    )


def _cut(samples: Samples, spoken: list[tuple[int, int]]) -> int:
    """Just before the last speech, which may go on past these samples."""
    if not spoken or spoken[-1][1] < len(samples) - 2 * _MARGIN:
        return len(samples) - _MARGIN
    start, earlier_end = spoken[-1][0], spoken[-2][1] if len(spoken) > 1 else 0
    if (cut := max(start - _MARGIN, (earlier_end + start) // 2)) >= _SHORTEST:
        return cut
    # No one has paused, so the quietest moment near the end has to do.
    loudness = np.abs(samples[-_SHORTEST:]).reshape(-1, _FRAME).mean(axis=1)
    return len(samples) - _SHORTEST + int(loudness.argmin()) * _FRAME + _FRAME // 2

"""Words a transcript in each of OpenAI's formats."""

import html
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict

from pydantic import BaseModel

from backends.audio import Heard, Segment
from gateway.http.replies import Whole
from schemas.openai.audio import (
    DurationUsage,
    TranscriptDelta,
    TranscriptDone,
    Transcription,
    TranscriptionSegment,
    TranscriptionWord,
    TranslationRequest,
    VerboseTranscription,
)


def as_text(text: str) -> Whole:
    """OpenAI sends subtitles under this type too."""
    return Whole(text, media_type="text/plain")


def encode(body: TranslationRequest, parts: list[Heard], seconds: int, translated: bool) -> Whole:
    segments = [segment for part in parts for segment in part.segments]
    text, usage = _text_of(segments).strip(), DurationUsage(seconds=seconds)
    match body.response_format:
        case "json":
            return Whole(Transcription(text=text, usage=usage).model_dump_json())
        case "text":
            return as_text(text + "\n")
        case "srt":
            cues = (f"{n}\n{_times(s, ',')}\n{_line(s)}\n\n" for n, s in enumerate(segments, 1))
            return as_text("".join(cues))
        case "vtt":
            cues = (f"{_times(s, '.')}\n{html.escape(_line(s), quote=False)}\n\n" for s in segments)
            return as_text("WEBVTT\n\n" + "".join(cues))
    last = parts[-1] if parts else Heard(0)
    verbose = VerboseTranscription(
        task="translate" if translated else "transcribe",
        language="english" if translated else last.language,
        duration=round(last.seconds, 2),
        text=text,
        usage=usage,
    )
    if "segment" in body.timestamp_granularities:
        verbose.segments = [TranscriptionSegment(id=n, **asdict(s)) for n, s in enumerate(segments)]
    if "word" in body.timestamp_granularities:
        verbose.words = [TranscriptionWord(**asdict(w)) for s in segments for w in s.words]
    return Whole(verbose.model_dump_json())


async def events(parts: AsyncIterator[Heard]) -> AsyncIterator[Sequence[BaseModel]]:
    texts: list[str] = []
    async for part in parts:
        for segment in part.segments:
            texts.append(segment.text if texts else segment.text.lstrip())
            yield [TranscriptDelta(delta=texts[-1])]
    yield [TranscriptDone(text="".join(texts))]


def _text_of(segments: list[Segment]) -> str:
    return "".join(segment.text for segment in segments)


def _line(segment: Segment) -> str:
    """A blank line would end its cue, and an arrow would start another."""
    return " ".join(segment.text.split()).replace("-->", "→")


def _times(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"

"""The requests that transcribe and speak, and what comes back from them."""

from dataclasses import dataclass, field
from typing import Literal

SoundFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]


@dataclass(frozen=True, slots=True)
class Recording:
    """A caller's file. As a request: say how long it is, or what is wrong with it."""

    path: str
    # A longer one is refused.
    most_seconds: int
    owner: str = ""
    # The file itself, for a worker on another machine.
    data: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class Transcribe:
    recording: Recording
    # Into English.
    translate: bool = False
    # Those that it may be in, as the caller named them. With none, it may be in any.
    languages: tuple[str, ...] = ()
    # Text in the style, and with the spellings, that the transcript should have.
    prompt: str = ""
    temperature: float = 0.0
    times_words: bool = False
    owner: str = ""


@dataclass(frozen=True, slots=True)
class Speak:
    text: str
    # One of `ModelInfo.voices`.
    voice: str
    speed: float = 1.0
    format: SoundFormat = "mp3"
    owner: str = ""


@dataclass(frozen=True, slots=True)
class Word:
    word: str
    start: float
    end: float


@dataclass(frozen=True, slots=True)
class Segment:
    """Times are in seconds from the start of the recording."""

    start: float
    end: float
    # With the space that parts it from the segment before, if its language has spaces.
    text: str
    words: list[Word] = field(default_factory=list)
    # The rest is Whisper's account of how it went.
    seek: int = 0
    tokens: list[int] = field(default_factory=list)
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0


@dataclass(frozen=True, slots=True)
class Heard:
    """What a stretch of a recording has added to its transcript."""

    # Where the stretch ends.
    seconds: float
    # Its English name, in lower case. Empty until someone has spoken.
    language: str = ""
    segments: list[Segment] = field(default_factory=list)

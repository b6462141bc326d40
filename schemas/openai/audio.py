"""POST /v1/audio/transcriptions, /translations and /speech"""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from schemas.common import Items, Omitted, RequestModel, UserFields, refusal
from schemas.uploads import FileField

T = TypeVar("T")
# OpenAI takes 4,096. This is over twenty minutes of speech.
MAX_SPEECH_CHARACTERS = 20_000

# A form's list of one item looks like that item, unless its name ends in [].
FormList = Annotated[Items[T], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Language = Annotated[str, Field(max_length=40)]


class RelayedRecording(RequestModel, UserFields):
    """All that is read of a form that goes to an upstream."""

    file: FileField
    model: str
    response_format: str = "json"


class TranslationRequest(RelayedRecording):
    prompt: str = Field("", description="Its last 223 tokens set the style and the spellings.")
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    temperature: float = Field(0, ge=0, le=1)
    language: Language | None = Field(None, description="Of the speech. By default it is detected.")
    languages: FormList[Language] = Field([], description="It is detected among these.")
    keywords: FormList[str] = Field([], description="They are added to the prompt.")
    timestamp_granularities: FormList[Literal["word", "segment"]] = ["segment"]

    @model_validator(mode="after")
    def _can_show_words(self) -> Self:
        if "word" in self.timestamp_granularities and self.response_format != "verbose_json":
            reason = "The times of words need the `response_format` verbose_json"
            raise refusal("timestamp_granularities", reason, "invalid_value")
        return self


class TranscriptionRequest(TranslationRequest):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "include": ("Whisper gives a logprob only for each segment, in verbose_json",),
        "known_speaker_names": ("Whisper does not tell speakers apart",),
        "known_speaker_references": ("Whisper does not tell speakers apart",),
    }

    stream: bool = False

    @model_validator(mode="after")
    def _can_stream(self) -> Self:
        if self.stream and self.response_format not in ("json", "text"):
            reason = "A stream has only text, so `response_format` should be json or text"
            raise refusal("stream", reason, "invalid_value")
        return self


class DurationUsage(BaseModel):
    type: Literal["duration"] = "duration"
    seconds: int


class Transcription(BaseModel):
    text: str
    usage: DurationUsage


class TranscriptionWord(BaseModel):
    word: str
    start: float
    end: float


class TranscriptionSegment(BaseModel):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class VerboseTranscription(Transcription):
    task: Literal["transcribe", "translate"]
    language: str = Field(description="Such as english. Empty if no one speaks.")
    duration: float
    segments: Omitted[list[TranscriptionSegment]] = None
    words: Omitted[list[TranscriptionWord]] = None


class TranscriptDelta(BaseModel):
    type: Literal["transcript.text.delta"] = "transcript.text.delta"
    delta: str


class TranscriptDone(BaseModel):
    type: Literal["transcript.text.done"] = "transcript.text.done"
    text: str


class CustomVoice(BaseModel):
    id: str


class RelayedSpeech(RequestModel, UserFields):
    """All that is read of a request that goes to an upstream."""

    model: str
    input: str
    response_format: str = "mp3"


class SpeechRequest(RelayedSpeech):
    input: str = Field(min_length=1, max_length=MAX_SPEECH_CHARACTERS)
    voice: str | CustomVoice = Field("", description="One of the model's `voices`, or of OpenAI's.")
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(1, ge=0.25, le=4)
    stream_format: Literal["audio", "sse"] = "audio"


class SpeechDelta(BaseModel):
    type: Literal["speech.audio.delta"] = "speech.audio.delta"
    audio: str = Field(description="The next part of the file, in base64.")


class SpeechUsage(BaseModel):
    input_tokens: int = Field(description="A character counts as a token.")
    output_tokens: int = 0
    total_tokens: int


class SpeechDone(BaseModel):
    type: Literal["speech.audio.done"] = "speech.audio.done"
    usage: SpeechUsage

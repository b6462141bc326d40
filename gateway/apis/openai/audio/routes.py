"""POST /v1/audio/transcriptions, /translations and /speech"""

import base64
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import Form, Response
from pydantic import BaseModel

from backends.audio import Heard, Recording, Speak, Transcribe
from backends.base import Task
from gateway.apis.openai.audio import transcripts
from gateway.apis.openai.audio.names import VOICES, first_model_for
from gateway.apis.openai.passthrough import Raw
from gateway.apis.openai.replies import CHUNKS
from gateway.http.replies import Binary, Reply, Stream, Whole
from gateway.http.routing import CurrentAttempt, Router
from gateway.inference.attempt import Attempt
from gateway.inference.audio import speak, transcribe
from gateway.inference.upstream.audio import AudioRelay
from schemas.openai.audio import (
    SpeechDelta,
    SpeechDone,
    SpeechRequest,
    SpeechUsage,
    TranscriptDelta,
    Transcription,
    TranscriptionRequest,
    TranslationRequest,
    VerboseTranscription,
)

_MEDIA_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}
_FORM = Form(media_type="multipart/form-data")


def _may_give(*media_types: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {each: {"schema": {"type": "string"}} for each in media_types}}}


async def _pass_on(task: Task, fields: dict[str, Any], attempt: Attempt) -> Reply:
    relay = AudioRelay(attempt, task, fields)
    media_type, form = await relay.open(), relay.asked.response_format
    if media_type == "text/event-stream":
        return Stream(([Raw(each)] async for each in relay.events()), CHUNKS)
    if task == "speak":
        usual = _MEDIA_TYPES.get(form, "application/octet-stream")
        return Binary(relay.sound(), media_type if media_type.startswith("audio/") else usual)
    if form.endswith("json"):
        return Raw(await relay.json())
    return transcripts.as_text(await relay.text())


router = Router("any key")


@router.inference(
    "/v1/audio/transcriptions",
    "transcription",
    passthrough=partial(_pass_on, "transcribe"),
    stand_in=first_model_for("transcription"),
    upload_limit="max_audio_mb",
    response_model=Transcription | VerboseTranscription,
    responses=_may_give("text/plain", "text/event-stream"),
)
async def create_transcription(
    body: Annotated[TranscriptionRequest, _FORM], attempt: CurrentAttempt
) -> Whole | Stream:
    parts = await _hear(body, attempt, translate=False)
    if body.stream:
        return Stream(transcripts.events(parts), CHUNKS, {}, lambda: [TranscriptDelta(delta="")])
    return await _whole(body, attempt, parts, translated=False)


@router.inference(
    "/v1/audio/translations",
    "translation",
    passthrough=partial(_pass_on, "translate"),
    stand_in=first_model_for("translation"),
    upload_limit="max_audio_mb",
    response_model=Transcription | VerboseTranscription,
    responses=_may_give("text/plain"),
)
async def create_translation(
    body: Annotated[TranslationRequest, _FORM], attempt: CurrentAttempt
) -> Whole:
    """Into English."""
    return await _whole(body, attempt, await _hear(body, attempt, translate=True), translated=True)


@router.inference(
    "/v1/audio/speech",
    "speech",
    passthrough=partial(_pass_on, "speak"),
    stand_in=first_model_for("speech"),
    response_model=None,
    response_class=Response,
    responses=_may_give(*_MEDIA_TYPES.values(), "text/event-stream"),
)
async def create_speech(body: SpeechRequest, attempt: CurrentAttempt) -> Binary | Stream:
    """The file is sent as it is made, a sentence at a time."""
    voice = body.voice if isinstance(body.voice, str) else body.voice.id
    request = Speak(body.input, voice, body.speed, body.response_format)
    parts = await speak(attempt, body.model, request, VOICES, body.end_user)
    if body.stream_format == "sse":
        return Stream(_speech_events(parts, len(body.input)), CHUNKS)
    return Binary(parts, _MEDIA_TYPES[body.response_format])


async def _hear(
    body: TranslationRequest, attempt: Attempt, translate: bool
) -> AsyncIterator[Heard]:
    request = Transcribe(
        Recording(body.file.path, attempt.settings.max_audio_seconds),
        translate,
        languages=tuple([body.language] if body.language else body.languages),
        prompt=f"{body.prompt} {', '.join(body.keywords)}".strip(),
        temperature=body.temperature,
        times_words="word" in body.timestamp_granularities,
    )
    return await transcribe(attempt, body.model, request, body.end_user)


async def _whole(
    body: TranslationRequest, attempt: Attempt, parts: AsyncIterator[Heard], translated: bool
) -> Whole:
    heard = [part async for part in parts]
    assert attempt.context.work is not None
    seconds = attempt.context.work.usage.audio_seconds
    return await attempt.encode(lambda: transcripts.encode(body, heard, seconds, translated))


async def _speech_events(
    parts: AsyncIterator[bytes], characters: int
) -> AsyncIterator[Sequence[BaseModel]]:
    async for part in parts:
        yield [SpeechDelta(audio=base64.b64encode(part).decode())]
    yield [SpeechDone(usage=SpeechUsage(input_tokens=characters, total_tokens=characters))]

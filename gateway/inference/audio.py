"""Transcribes recordings, and speaks texts."""

import math
from collections.abc import AsyncIterator, Collection
from dataclasses import replace

from backends.audio import Heard, Speak, Transcribe
from backends.base import Event, ModelInfo, Task
from gateway.accounts.ledger import TOKENS_PER_SECOND, audio_tokens
from gateway.errors import GatewayError, LimitError, quoted
from gateway.inference.attempt import Attempt
from gateway.inference.local import LocalExecutor

_VOICES_NAMED = 20


async def transcribe(
    attempt: Attempt, name: str, request: Transcribe, user: str = ""
) -> AsyncIterator[Heard]:
    """Returns once the file is known to be good. By the iterator's end the ledger has the work."""
    task: Task = "translate" if request.translate else "transcribe"
    executor = await LocalExecutor.admit(attempt, name, task, user)
    if attempt.key.budget is not None or attempt.key.tpm:
        heard = (await executor.ask(request.recording)).heard
        assert heard is not None
        await reserve(attempt, seconds=math.ceil(heard.seconds))
    events = await _started(executor, task, request)
    return (event.heard async for event in events if event.heard)


async def speak(
    attempt: Attempt, name: str, request: Speak, usual: Collection[str] = (), user: str = ""
) -> AsyncIterator[bytes]:
    """As `transcribe`. The voices in `usual` are the model's first, unless it has them itself."""
    executor = await LocalExecutor.admit(attempt, name, "speak", user)
    voice = _voice(executor.model.info, request.voice, usual)
    await reserve(attempt, characters=len(request.text))
    events = await _started(executor, "speak", replace(request, voice=voice))
    return (event.sound async for event in events if event.sound)


async def reserve(attempt: Attempt, seconds: int = 0, characters: int = 0) -> None:
    tokens = audio_tokens(seconds, characters)
    try:
        await attempt.lease.reserve(tokens, tokens, tokens)
    except LimitError as error:
        rate = f"A second counts as {TOKENS_PER_SECOND} tokens" if seconds else ""
        error.message += f" {rate or 'A character counts as a token'}."
        raise


async def _started(
    executor: LocalExecutor, task: Task, request: Transcribe | Speak
) -> AsyncIterator[Event]:
    """Waits for the first event, so that a refusal is a plain error and a failure can fall back."""
    await executor.submit(task, replace(request, owner=executor.attempt.key.id))

    async def events(event: Event) -> AsyncIterator[Event]:
        while not event.done:
            yield event
            event = await executor.next()
        await executor.attempt.settle()
        yield event

    return events(await executor.next())


def _voice(info: ModelInfo, asked: str, usual: Collection[str]) -> str:
    word = asked.strip().lower()
    if own := next((each for each in info.voices if each.lower() == word), None):
        return own
    if not word or word in usual:
        return next(iter(info.voices), "")
    choices = ", ".join(info.voices[:_VOICES_NAMED]) + ", …" * (len(info.voices) > _VOICES_NAMED)
    message = f"This model has no voice {quoted(asked)}. Use one of: {choices}."
    raise GatewayError(message, param="voice")

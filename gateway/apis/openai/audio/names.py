"""OpenAI's names for models and voices, which some clients offer no way to change."""

import re
from collections.abc import Awaitable, Callable

from gateway.inference.attempt import Attempt
from gateway.models.facts import Capability, facts_of

VOICES = frozenset({
    "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage",
    "shimmer", "verse",
})  # fmt: skip
_MODELS = re.compile(r"|whisper-1|tts-1(-hd)?|gpt-([\w.]+-)*(tts|transcribe)(-[\d-]+)?")


def first_model_for(capability: Capability) -> Callable[[Attempt, object], Awaitable[str | None]]:
    """It stands in for a model of OpenAI's that is not served here, and where none is named."""

    async def stand_in(attempt: Attempt, name: object) -> str | None:
        catalog, name = attempt.catalog, "" if name is None else name
        if not isinstance(name, str) or not _MODELS.fullmatch(name[:100]) or catalog.has_name(name):
            return None
        targets = catalog.permitted(attempt.key.models)
        # Our own come first: a recording should not leave the machine by chance.
        for target in sorted(targets, key=lambda t: bool(t.model.upstream)):
            if capability in (await facts_of(target.model)).capabilities:
                return target.id
        return None

    return stand_in

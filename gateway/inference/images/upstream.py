"""Makes a conversation's images fit OpenAI's chat, where only a user sends any, and by URL."""

from functools import partial
from itertools import groupby

import pybase64
from msgspec.structs import replace

from gateway.chat.conversation import Image, Message, Part, Text
from gateway.constraints import budget
from gateway.inference.attempt import Attempt
from gateway.inference.images.files import FileReader, ImageFile, images_in, is_on_the_web
from gateway.inference.images.notes import with_notes
from gateway.models.facts import facts_of

_MOVED = "[The tool returned an image, which follows.]"
_HEADING = "The images that the tools returned:"


async def for_upstream(attempt: Attempt, name: str, messages: list[Message]) -> list[Message]:
    """The upstream fetches web addresses itself, and refuses a user's images if it has to."""
    if not await attempt.prepare(partial(images_in, messages)):
        return messages
    sees = "vision" in (await facts_of(attempt.find(name).model)).capabilities
    messages = await attempt.prepare(partial(_after_results if sees else with_notes, messages))
    own = await attempt.prepare(lambda: [i for i in images_in(messages) if not is_on_the_web(i)])
    files = iter(await FileReader(attempt).read(own))

    def sent(part: Part) -> Part:
        is_own = isinstance(part, Image) and not is_on_the_web(part)
        return replace(part, url=_data_url(next(files))) if is_own else part

    return await attempt.prepare(
        lambda: [replace(m, parts=list(map(sent, budget.each(m.parts)))) for m in messages],
        is_simple=False,
    )


def _after_results(messages: list[Message]) -> list[Message]:
    """No other message may stand between the results of one turn's calls."""
    arranged: list[Message] = []
    for are_results, group in groupby(budget.each(messages), lambda each: each.role == "tool"):
        run = list(group)
        arranged += with_notes(run, _MOVED)
        if are_results and (images := images_in(run)):
            arranged.append(Message("user", [Text(_HEADING), *images]))
    return arranged


def _data_url(file: ImageFile) -> str:
    return f"data:{file.media_type};base64,{pybase64.b64encode_as_string(file.image.data)}"

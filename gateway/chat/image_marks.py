"""Stands for an image in a prompt's text, and gets that through a chat template.

Until a prompt is tokenised, an image is a mark in its message's text. The backend writes the
model's own tokens around it, so what the template writes for an image is turned back into the mark.
"""

import re
import secrets
from collections.abc import Callable, Collection, Container, Iterator
from functools import cached_property
from typing import Any

from backends.base import Image
from backends.escaping import BREAK
from gateway.chat.formats.generic import Messages
from gateway.constraints import budget
from gateway.errors import GatewayError

# No caller sees it, so none can write it. Templates leave letters and digits as they are.
_SECRET = f"image{secrets.token_hex(8)}"
MARK = re.compile(f"({_SECRET}[0-9a-f]{{32}}(?:low|high))")
_PART = {"type": "image"}


def mark_for(image: Image) -> str:
    """Two prompts' texts then differ where their images do."""
    return f"{_SECRET}{image.digest[:16].hex()}{image.detail}"


def split(prompt: str, known: Container[str]) -> tuple[list[str], list[str]]:
    """The texts around the known marks, and those marks."""
    found = [each for each in MARK.finditer(prompt) if each[0] in known]
    starts, ends = [0, *(each.end() for each in found)], [*(each.start() for each in found), None]
    return [prompt[a:b] for a, b in zip(starts, ends, strict=True)], [each[0] for each in found]


class ImagePlacer:
    """Templates space and frame a user's images in ways of their own, so they get those as parts.

    Many refuse an image in any other turn, or drop it. There the mark stays in the text.
    """

    def __init__(self, trial: Callable[[Messages], str], reserved: Collection[str]) -> None:
        """`reserved` are the tokens that no user's text can spell."""
        self._trial, self._reserved = trial, reserved

    def as_parts(self, messages: Messages, translated: Messages) -> tuple[Messages, list[str]]:
        """`translated`, with parts for the users' marks in `messages`. Then those marks."""
        result, marks = list(translated), list[str]()
        for at, message in enumerate(budget.each(messages)):
            if message["role"] == "user" and _SECRET in message["content"] and self._placeholder:
                pieces = MARK.split(message["content"])
                result[at] = result[at] | {"content": list(_parts(pieces[::2]))}
                marks += pieces[1::2]
        return result, marks

    def with_marks(self, prompt: str, marks: list[str]) -> str:
        if not marks:
            return prompt
        first, *rest = prompt.split(self._placeholder)
        if len(rest) != len(marks):
            counts = f"writes {len(rest)} of the {len(marks)} images in the user's messages"
            raise GatewayError(f"The model's chat template {counts}.", param="messages")
        return first + "".join(mark + text for mark, text in zip(marks, rest, strict=True))

    @cached_property
    def _placeholder(self) -> str:
        """From the first token that only an image brings, to the last. "" if there is none."""
        words = {"type": "text", "text": "Sample"}
        without, with_one = (
            self._trial([{"role": "user", "content": parts}]) for parts in ([words], [_PART, words])
        )
        own = [token for token in self._reserved if token in with_one and token not in without]
        if not own:
            return ""
        start = min(with_one.find(token) for token in own)
        found = with_one[start : max(with_one.rfind(token) + len(token) for token in own)]
        twice = self._trial([{"role": "user", "content": [_PART, words, _PART]}])
        return found if "Sample" in twice and twice.count(found) == 2 else ""


def _parts(texts: list[str]) -> Iterator[dict[str, Any]]:
    """`texts` are those before, between and after the images."""
    for at, text in enumerate(texts, 1):
        is_last = at == len(texts)
        if text:
            # Some templates join all the texts, where two halves could then make a control token.
            ending = "" if is_last or text[-1].isspace() else BREAK
            yield {"type": "text", "text": text + ending}
        if not is_last:
            yield _PART

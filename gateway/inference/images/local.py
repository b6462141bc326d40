"""Carries images into a local model's prompt: as marks in its text, and then as tokens."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cachetools import LRUCache
from msgspec.structs import replace

from backends import base
from gateway.chat import image_marks
from gateway.chat.conversation import Image, Message, Text
from gateway.constraints import budget
from gateway.errors import GatewayError
from gateway.inference.images.files import FileReader, images_in, naming
from gateway.inference.images.notes import with_notes
from gateway.inference.local import LocalExecutor
from gateway.inference.prompts import ALWAYS_READ_CHARACTERS, too_long
from gateway.models.served import ServedModel

# An agent sends all its screenshots with every turn, and the worker need not be asked again.
_REMEMBERED_TOKENS = 2**20
_remembered: "WeakKeyDictionary[ServedModel, LRUCache[object, list[int]]]" = WeakKeyDictionary()


class Span(NamedTuple):
    """The tokens of one image in a prompt."""

    start: int
    end: int
    image: base.Image


class PromptImages:
    """For one request."""

    def __init__(self, executor: LocalExecutor) -> None:
        self._executor = executor
        # By their marks.
        self._read: dict[str, tuple[Image, base.Image]] = {}

    @property
    def all(self) -> list[base.Image]:
        return [image for _, image in self._read.values()]

    async def with_marks(self, messages: list[Message]) -> list[Message]:
        """Each image becomes text: a mark, or a note if it is a tool's and the model is blind."""
        prepare = self._executor.attempt.prepare
        if not (images := await prepare(partial(images_in, messages))):
            return messages
        if not self._executor.model.info.sees:
            messages = await prepare(partial(with_notes, messages))
            images = await prepare(partial(images_in, messages))
        marks = iter(await self._marks(images))

        def marked(message: Message) -> Message:
            parts = [Text(next(marks)) if isinstance(p, Image) else p for p in message.parts]
            return replace(message, parts=parts)

        return await prepare(lambda: list(map(marked, budget.each(messages))))

    async def tokenize(self, prompt: str) -> tuple[list[int], list[Span]]:
        """Raises a ContextError if its images are far too many to be worth counting."""
        texts, marks = image_marks.split(prompt, self._read) if self._read else ([prompt], [])
        tokens, *following = await self._executor.tokenize(texts, add_special=False)
        info, spans, counted = self._executor.model.info, [], 0
        for mark, after in zip(marks, following, strict=True):
            own = await self._tokens(*self._read[mark])
            spans.append(Span(len(tokens), len(tokens) + len(own), self._read[mark][1]))
            tokens += own + after
            if (counted := counted + len(own)) > max(info.context, ALWAYS_READ_CHARACTERS):
                raise too_long(info, len(tokens), "messages", "at least ")
        return tokens, spans

    async def tokenize_each(self, texts: list[str]) -> list[list[int]]:
        if self._read and any(map(image_marks.MARK.search, texts)):
            return [(await self.tokenize(text))[0] for text in texts]
        return await self._executor.tokenize(texts, add_special=False)

    async def _marks(self, images: Sequence[Image]) -> list[str]:
        if images and not self._executor.model.info.sees:
            raise _blind(self._executor.model, images[0])
        marks = []
        files = await FileReader(self._executor.attempt).read(images)
        for given, (image, _) in zip(images, files, strict=True):
            marks.append(image_marks.mark_for(image))
            self._read.setdefault(marks[-1], (given, image))
        return marks

    async def _tokens(self, given: Image, image: base.Image) -> list[int]:
        model, scope = self._executor.model, self._executor.scope
        known = _remembered.setdefault(model, LRUCache(_REMEMBERED_TOKENS, len))
        key = model.backend.restarts, scope, image.digest, image.detail
        if (tokens := known.get(key)) is None:
            with naming(given):
                [tokens] = (await self._executor.ask(base.TokenizeImage(image, scope))).tokens
            known[key] = tokens
        return tokens


def _blind(model: ServedModel, image: Image) -> GatewayError:
    cause = f": {model.info.why_blind}" if model.info.why_blind else ". Choose one with `vision`"
    message = f"`{image.param}` is an image, and the model {model.name!r} reads only text{cause}."
    return GatewayError(message, param=image.param, code="unsupported_parameter")

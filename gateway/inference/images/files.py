"""Gets the file of each image, from wherever the caller put it, and checks it against limits."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import pybase64

from backends import base
from backends.errors import RequestError
from backends.images import check_bytes, read_header
from gateway.chat.conversation import Image, Message
from gateway.constraints import budget
from gateway.errors import GatewayError
from gateway.inference.attempt import Attempt
from gateway.store import files

MAX_IMAGES = 1000
# Of one request. Decoding them is not billed.
MAX_TOTAL_PIXELS = 3 * 10**9
# For all of one request's URLs.
FETCH_SECONDS = 30
_FETCHES_AT_ONCE = 8
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class ImageFile(NamedTuple):
    image: base.Image
    media_type: str


def images_in(messages: list[Message]) -> list[Image]:
    return [image for message in budget.each(messages) for image in message.images]


def is_on_the_web(image: Image) -> bool:
    return image.url[:8].lower().startswith(("http://", "https://"))


@contextmanager
def naming(image: Image) -> Iterator[None]:
    """For a RequestError whose words follow the image's name."""
    try:
        yield
    except RequestError as error:
        message = f"The image in `{image.param}` {error}."
        raise GatewayError(message, param=image.param, code="invalid_image") from None


class FileReader:
    """For one request."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        # What comes from the web and the store may be as large as a stored conversation.
        self._most_mb, self._bytes, self._pixels = 2 * attempt.settings.max_body_mb, 0, 0
        self._outside: dict[str, bytes] = {}

    async def read(self, images: Sequence[Image]) -> list[ImageFile]:
        if len(images) > MAX_IMAGES:
            message = f"The request has {len(images)} images, and the most is {MAX_IMAGES}."
            raise GatewayError(message, param=images[MAX_IMAGES].param, code="too_many_images")
        await self._fetch(list({i.url: i for i in reversed(images) if is_on_the_web(i)}.values()))
        return await self._attempt.prepare(
            lambda: list(map(self._read, budget.each(images))), is_simple=False
        )

    async def _fetch(self, images: list[Image]) -> None:
        if not images:
            return
        # aiohttp is slow to import.
        from gateway.inference.images.fetching import fetch

        turns, hosts = asyncio.Semaphore(_FETCHES_AT_ONCE), self._attempt.settings.image_hosts

        async def one(image: Image) -> None:
            with naming(image):
                try:
                    async with asyncio.timeout(FETCH_SECONDS), turns:
                        self._outside[image.url] = await fetch(image.url, hosts, self._count)
                except TimeoutError:
                    raise RequestError(f"was not fetched within {FETCH_SECONDS} s") from None

        try:
            async with asyncio.TaskGroup() as group:
                for image in reversed(images):
                    group.create_task(one(image))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _read(self, image: Image) -> ImageFile:
        with naming(image):
            header = read_header(data := self._data(image))
            self._pixels += header.pixels
            if self._pixels > MAX_TOTAL_PIXELS:
                raise RequestError(f"takes the request's images past {MAX_TOTAL_PIXELS:,} pixels")
        detail: base.Detail = "low" if image.detail == "low" else "high"
        return ImageFile(base.Image.of(data, detail), header.media_type)

    def _data(self, image: Image) -> bytes:
        if is_on_the_web(image):
            return self._outside[image.url]
        if image.url[:5].lower() == "data:":
            return _inline(image.url)
        if image.url or not image.file_id:
            raise RequestError("needs a data URL, an http or https URL, or a file's id")
        if (key := f"file {image.file_id}") not in self._outside:
            self._outside[key] = self._stored(image)
        return self._outside[key]

    def _stored(self, image: Image) -> bytes:
        store = self._attempt.store.database
        try:
            with store.reading() as connection:
                file = files.find(connection, self._attempt.key.id, image.file_id)
        except GatewayError as error:
            error.param = image.param
            raise
        self._count(file.bytes, file.bytes)
        return b"".join(budget.each(files.read(store, file)))

    def _count(self, size: int, added: int) -> None:
        check_bytes(size)
        self._bytes += added
        if self._bytes > self._most_mb * 2**20:
            limit = f"{self._most_mb} MB, which is twice `max_body_mb`"
            raise RequestError(f"takes the images from URLs and files past {limit}")


def _inline(url: str) -> bytes:
    """It takes base64 as programs write it: in lines, for URLs, or with no padding."""
    start = url.find(",", 0, 256) + 1
    if not url[:start].lower().endswith("base64,"):
        raise RequestError("is a data URL that lacks `;base64,`")
    with suppress(ValueError):
        return pybase64.b64decode(url[start:], validate=True)
    try:
        bare = url[start:].encode().translate(_URL_SAFE, b" \t\r\n=")
        return pybase64.b64decode(bare + b"=" * (-len(bare) % 4), validate=True)
    except ValueError:
        raise RequestError("is not valid base64") from None

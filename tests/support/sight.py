"""Prompts with images, for an engine in the test's own process."""

import io

from PIL import Image as Pillow

from backends.base import Image
from tests.support.driving import greedy


def image_of(picture, detail="high"):
    picture.save(file := io.BytesIO(), "PNG")
    return Image.of(file.getvalue(), detail)


def plain(colour, width=64, detail="high"):
    return image_of(Pillow.new("RGB", (width, 32), colour), detail)


def tokens_of(engine, *parts, scope=""):
    """A part is an image, or tokens. Bytes are tokens to the scripted runtime."""
    lists = (engine.sight.tokenize(scope, p) if isinstance(p, Image) else p for p in parts)
    return [token for each in lists for token in each]


def asking(engine, *parts, **options):
    images = [part for part in parts if isinstance(part, Image)]
    return greedy(tokens_of(engine, *parts), images=images, **options)

"""Where the tiles of images lie among a sequence's tokens."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from backends.base import Image
from backends.engine.runtime import Tile
from backends.errors import RequestError


class Span(NamedTuple):
    start: int
    end: int
    tile: Tile
    image: Image
    # Among the image's tiles.
    number: int


class Layout:
    """The tokens that stand for an image, and its tiles among them."""

    def __init__(self, image: Image, parts: Iterable[int | Tile]) -> None:
        self.tokens = array("i")
        self.spans: list[Span] = []
        for part in parts:
            if isinstance(part, Tile):
                start, number = len(self.tokens), len(self.spans)
                self.spans.append(Span(start, start + part.tokens, part, image, number))
                self.tokens.frombytes(_ids(image, number, part.tokens))
            else:
                self.tokens.append(part)


def find_spans(tokens: "array[int]", layouts: Mapping[Image, Layout]) -> list[Span]:
    by_first_id: dict[int, list[tuple[Span, array[int]]]] = defaultdict(list)
    for image, layout in layouts.items():
        for span in layout.spans:
            ids = layout.tokens[span.start : span.end]
            by_first_id[ids[0]].append((span._replace(image=image), ids))
    negatives = np.flatnonzero(np.frombuffer(tokens, np.intc) < 0)
    spans, passed = [], 0
    while passed < len(negatives):
        start = int(negatives[passed])
        for span, ids in by_first_id[tokens[start]]:
            if tokens[start : start + len(ids)] == ids:
                spans.append(span._replace(start=start, end=start + len(ids)))
                passed += len(ids)
                break
        else:
            raise RequestError("the prompt has a part of an image, or one that was not sent")
    return spans


def without_images(tokens: Iterable[int]) -> list[int]:
    return [token for token in tokens if token >= 0]


def _ids(image: Image, number: int, count: int) -> bytes:
    """Each has 31 bits of its own, so no two images agree on a whole tile.

    Other settings can give the same tile fewer tokens, and a saved one must not then pass for it.
    """
    stream = hashlib.shake_128(image.digest + f"{image.detail} {number} {count}".encode())
    return bytes(np.frombuffer(stream.digest(4 * count), np.intc) | np.intc(-(2**31)))

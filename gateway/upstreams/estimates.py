"""Counts tokens with tiktoken, for a model whose own tokenizer is on another server."""

import asyncio
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from functools import cache
from typing import Any

import tiktoken

from backends.logs import one_line

log = logging.getLogger(__name__)

# tiktoken's time grows with the square of a word's length.
_PIECE_CHARACTERS = 2000
_CHARACTERS_PER_TOKEN = 4
_PATIENCE_SECONDS = 5
# Of an image or a sound, which is not text whatever its encoding.
_NOT_TEXT = ("image_url", "input_audio", "file", "logprobs", "id", "type")


@cache
def _vocabulary() -> "tuple[Future[tiktoken.Encoding], float]":
    """And until when to wait for it. It has a thread of its own, since a download can hang."""
    loading = Future[tiktoken.Encoding]()

    def load() -> None:
        try:
            loading.set_result(tiktoken.get_encoding("cl100k_base"))
        except (OSError, ValueError) as error:
            log.warning("estimating tokens by length, without cl100k_base: %s", one_line(error))

    threading.Thread(target=load, daemon=True).start()
    return loading, time.monotonic() + _PATIENCE_SECONDS


async def estimate(value: Any) -> int:
    """The tokens of all the text in some JSON. Without tiktoken's vocabulary, by its length."""
    loading, deadline = _vocabulary()
    while not loading.done() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    encode = loading.result().encode_ordinary if loading.done() else None

    def count(leaf: str | int) -> int:
        if isinstance(leaf, int):
            return 1
        if encode is None:
            return -(-len(leaf) // _CHARACTERS_PER_TOKEN)
        starts = range(0, len(leaf), _PIECE_CHARACTERS)
        return sum(len(encode(leaf[at : at + _PIECE_CHARACTERS])) for at in starts)

    return await asyncio.to_thread(lambda: sum(map(count, _leaves(value))))


def text_of(choice: dict[str, Any]) -> str:
    """What a model wrote in one choice of a reply or of a chunk."""
    said = choice.get("delta") or choice.get("message") or choice.get("text")
    if isinstance(said, dict):
        said = [value for name, value in said.items() if name != "role"]
    return "".join(leaf for leaf in _leaves(said) if isinstance(leaf, str))


def _leaves(value: Any) -> Iterator[str | int]:
    if isinstance(value, dict):
        value = [each for name, each in value.items() if name not in _NOT_TEXT]
    if isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    elif isinstance(value, str | int):
        yield value

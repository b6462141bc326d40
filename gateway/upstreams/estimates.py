"""Counts tokens with tiktoken, for a model whose own tokenizer is on another server."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any

from gateway.errors import APIError
from gateway.openai_tokens import cl100k

# tiktoken's time grows with the square of a word's length.
_PIECE_CHARACTERS = 2000
_CHARACTERS_PER_TOKEN = 4
_RETRY_SECONDS = 600
# Of an image or a sound, which is not text whatever its encoding.
_NOT_TEXT = ("image_url", "input_audio", "file", "logprobs", "id", "type")

_unavailable_until = 0.0


async def estimate(value: Any) -> int:
    """The tokens of all the text in some JSON. Without tiktoken's vocabulary, by its length."""
    global _unavailable_until
    encode = None
    if time.monotonic() >= _unavailable_until:
        try:
            encode = (await cl100k()).encode_ordinary
        except APIError:
            _unavailable_until = time.monotonic() + _RETRY_SECONDS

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

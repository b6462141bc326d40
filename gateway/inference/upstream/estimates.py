"""Counts tokens with tiktoken, for a model whose own tokenizer is on another server."""

import asyncio
from collections.abc import Iterator
from typing import Any

from gateway.inference.cl100k import cl100k

# tiktoken's time grows with the square of a word's length.
_PIECE_CHARACTERS = 2000
_CHARACTERS_PER_TOKEN = 4
# Of an image or a sound, which is not text whatever its encoding.
_NOT_TEXT = ("image_url", "input_audio", "file", "logprobs", "id", "type")


async def estimate(value: Any) -> int:
    """The tokens of all the text in some JSON. Without tiktoken's vocabulary, by its length."""
    encoding = await cl100k.at_hand()
    encode = encoding.encode_ordinary if encoding else None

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

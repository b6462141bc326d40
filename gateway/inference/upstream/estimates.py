"""Counts tokens with tiktoken, for a model whose own tokenizer is on another server."""

from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import to_json

from gateway.constraints import budget
from gateway.inference.attempt import Attempt
from gateway.inference.cl100k import cl100k

# tiktoken's time grows with the square of a word's length.
_PIECE_CHARACTERS = 2000
_CHARACTERS_PER_TOKEN = 4
# Of an image or a sound, which is not text whatever its encoding.
_NOT_TEXT = ("image_url", "input_audio", "file", "logprobs", "id", "type")
_TEXT_FIELDS = ("messages", "prompt", "suffix", "input", "query", "documents", "texts")
# Any other field that is not a number may reach the prompt, as tools and schemas do.
_NOT_IN_PROMPT = {
    *("model", "user", "safety_identifier", "metadata", "prompt_cache_key", "service_tier"),
    *("stop", "stop_token_ids", "logit_bias", "stream_options", "encoding_format"),
}


async def estimate(attempt: Attempt, leaves: Iterable[str | int]) -> int:
    """The tokens of texts and token ids. Without tiktoken's vocabulary, by its length."""
    encoding = await cl100k.at_hand()
    encode = encoding.encode_ordinary if encoding else None

    def count(leaf: str | int) -> int:
        if isinstance(leaf, int):
            return 1
        if encode is None:
            return -(-len(leaf) // _CHARACTERS_PER_TOKEN)
        starts = range(0, len(leaf), _PIECE_CHARACTERS)
        return sum(len(encode(leaf[at : at + _PIECE_CHARACTERS])) for at in budget.each(starts))

    return await attempt.encode(lambda: sum(map(count, budget.each(leaves))))


def prompt_of(fields: dict[str, Any]) -> Iterator[str | int]:
    for name, value in budget.each(fields.items()):
        if name in _TEXT_FIELDS:
            yield from _leaves(value)
        elif value and isinstance(value, str | list | dict) and name not in _NOT_IN_PROMPT:
            yield to_json(value).decode()


def text_of(choice: dict[str, Any]) -> str:
    """What a model wrote in one choice of a reply or of a chunk."""
    said = choice.get("delta") or choice.get("message") or choice.get("text")
    if isinstance(said, dict):
        repeated = "reasoning" if said.get("reasoning_content") else None
        said = [value for name, value in said.items() if name not in ("role", repeated)]
    return "".join(leaf for leaf in _leaves(said) if isinstance(leaf, str))


def _leaves(value: Any) -> Iterator[str | int]:
    if isinstance(value, dict):
        # A call's arguments may be an object, all of which is text.
        value = [
            to_json(each).decode() if name == "arguments" and isinstance(each, dict) else each
            for name, each in value.items()
            if name not in _NOT_TEXT
        ]
    if isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    elif isinstance(value, str | int):
        yield value

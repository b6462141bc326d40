"""Reads JSON that a caller wrote: a request's body, a batch's line, or a call's arguments."""

import re
from typing import Any

from pydantic_core import from_json

from gateway.constraints import budget

# Each costs memory and time far beyond its few bytes. Numbers, of which prompts have many, do not.
MAX_CONTAINERS, MAX_STRINGS = 250_000, 1_000_000
# An escaped backslash, a whole surrogate pair, or, in the group, half of one.
_SURROGATES = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)


class TooManyValuesError(ValueError):
    pass


def read_json(data: bytes) -> Any:
    """Raises ValueError. Unlike the json module, this refuses NaN and nesting past 200 levels."""
    _check_size(data)
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        if "hex escape" not in str(error):
            raise
    # Clients that cut text by UTF-16 units leave half an emoji, and send it again with every turn.
    return from_json(_SURROGATES.sub(_mended, data), allow_inf_nan=False)


def _mended(match: re.Match[bytes]) -> bytes:
    budget.check()
    return rb"\ufffd" if match[1] else match[0]


def _check_size(data: bytes) -> None:
    """By counting bytes, since a parser would hold the interpreter until it had built them all."""
    if len(data) <= MAX_CONTAINERS:
        return
    if _containers(data) <= MAX_CONTAINERS and data.count(b'"') <= 2 * MAX_STRINGS:
        return
    # Some of those may be inside strings.
    plain = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if plain.count(b'"') > 2 * MAX_STRINGS:
        raise TooManyValuesError(f"over {MAX_STRINGS} strings")
    budget.check()
    if _containers(b"".join(plain.split(b'"')[::2])) > MAX_CONTAINERS:
        raise TooManyValuesError(f"over {MAX_CONTAINERS} objects and arrays")


def _containers(data: bytes) -> int:
    return data.count(b"[") + data.count(b"{")

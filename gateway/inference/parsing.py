"""Reads the JSON of a request's body or of a batch's line."""

import codecs
from typing import Any

from pydantic_core import from_json

from gateway.errors import GatewayError


def parse_json(body: bytes, what: str = "The body") -> Any:
    """Unlike the json module, this refuses NaN, lone surrogates and nesting past 200 levels."""
    try:
        return from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        cause = str(error)
        if "hex escape" in cause or "unicode code point" in cause:
            cause = f"a string has a lone surrogate or is not UTF-8 ({cause})"
        raise GatewayError(f"{what} is not valid JSON: {cause}.", code="invalid_json") from error

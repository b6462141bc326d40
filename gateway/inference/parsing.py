"""Reads the JSON of a request's body or of a batch's line."""

import codecs
from typing import Any

from gateway.chat.json_text import TooManyValuesError, read_json
from gateway.errors import GatewayError


def parse_json(body: bytes, what: str = "The body") -> Any:
    try:
        return read_json(body.removeprefix(codecs.BOM_UTF8))
    except TooManyValuesError as error:
        message = f"{what} has {error}. Split the request."
        raise GatewayError(message, kind="too_large", code="request_too_large") from error
    except ValueError as error:
        cause = f"a string is not UTF-8 ({error})" if "unicode code point" in str(error) else error
        raise GatewayError(f"{what} is not valid JSON: {cause}.", code="invalid_json") from error

"""What Ollama's requests and replies share."""

import math
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from schemas.common import RequestModel

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3}
_UNITS |= {"s": 1, "m": 60, "h": 3600, "": 1}
_AMOUNT = r"(\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(f"{_AMOUNT}({'|'.join(_UNITS)})")
_DURATION = re.compile(f"[-+]?({_AMOUNT}|({_AMOUNT}({'|'.join(filter(None, _UNITS))}))+)")
_MAX_DURATION_LENGTH = 64
# Go's clients send their longest duration to mean for ever.
_LONGEST_SECONDS = 10**9


def _seconds(given: Any) -> float:
    """Go's durations, and also a number in a string, as an environment variable gives it."""
    if isinstance(given, str) and len(given) <= _MAX_DURATION_LENGTH and _DURATION.fullmatch(given):
        total = sum(float(amount) * _UNITS[unit] for amount, unit in _PART.findall(given))
        given = -total if given.startswith("-") else total
    if isinstance(given, bool) or not isinstance(given, int | float):
        raise ValueError('Input should be a number of seconds, or a duration such as "1h30m"')
    return given if 0 <= given <= _LONGEST_SECONDS else math.inf


KeepAlive = Annotated[
    float,
    Field(allow_inf_nan=True, description='Seconds, or such as "5m". Below 0 is for ever.'),
    BeforeValidator(_seconds, json_schema_input_type=float | str),
]


class OllamaModel(RequestModel):
    """Ollama reads names in any letter case, and Go's clients send "" for what is not set."""

    @model_validator(mode="before")
    @classmethod
    def _as_go_reads_it(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name.lower(): value for name, value in data.items() if value != ""}


class ModelRequest(OllamaModel):
    model: str
    keep_alive: KeepAlive | None = None


class OllamaError(BaseModel):
    error: str

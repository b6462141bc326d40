"""Failures whose message is written for the user, to be shown without a traceback."""

from typing import Literal

Fault = Literal["request", "backend"]


class BackendError(Exception):
    """The backend failed. Unless it is a RequestError, that is no fault of the request."""

    fault: Fault = "backend"


class RequestError(BackendError):
    """The request is at fault, so trying it again, here or on another model, would not help."""

    fault: Fault = "request"


class LoadError(BackendError):
    """A model cannot be found, fetched, converted or loaded."""


class UnavailableError(BackendError):
    """The model cannot take work now, and a later try may succeed."""


class ConfigError(Exception):
    """A flag, a variable or the settings file is wrong."""

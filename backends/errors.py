"""Failures whose message is written for the user, to be shown without a traceback."""


class BackendError(Exception):
    """The backend failed through no fault of the request."""


class LoadError(BackendError):
    """A model cannot be found, fetched, converted or loaded."""


class UnavailableError(BackendError):
    """The model cannot take work now, and a later try may succeed."""


class ConfigError(Exception):
    """A flag, a variable or the settings file is wrong."""

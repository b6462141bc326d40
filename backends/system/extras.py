"""The optional packages that some backends, and llama.cpp's converter, need."""

from importlib.util import find_spec

from backends.errors import LoadError

INSTALL_COMMAND = (
    'in Hearthgate\'s folder run `make install EXTRAS=torch` or `pip install ".[torch]"`'
)


def missing(*packages: str) -> list[str]:
    """Without importing any, which takes seconds."""
    return [name for name in packages if not find_spec(name)]


def require(what: str, extra: str, *packages: str) -> None:
    if missing(*packages):
        command = INSTALL_COMMAND.replace("torch", extra)
        raise LoadError(f"{what} needs the `{extra}` extra; {command}")

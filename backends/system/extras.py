"""The optional packages that the torch backend and llama.cpp's converter need."""

from importlib.util import find_spec

INSTALL_COMMAND = (
    'in Hearthgate\'s folder run `make install EXTRAS=torch` or `pip install ".[torch]"`'
)


def missing(*packages: str) -> list[str]:
    """Without importing any, which takes seconds."""
    return [name for name in packages if not find_spec(name)]

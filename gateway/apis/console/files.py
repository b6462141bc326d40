"""The web console's files, by the path that each is served at."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader

_STATIC = Path(__file__).with_name("static")

FILES = {"/": _STATIC / "index.html"} | {
    f"/console/{path.relative_to(_STATIC).as_posix()}": path
    for path in _STATIC.rglob("*")
    if path.suffix in (".js", ".css", ".svg")
}


def content_of(path: Path) -> bytes:
    """The one HTML page is put together from the parts in each folder."""
    if path.suffix != ".html":
        return path.read_bytes()
    return Environment(loader=FileSystemLoader(_STATIC)).get_template(path.name).render().encode()

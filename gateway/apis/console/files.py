"""The web console's files, by the path that each is served at."""

from pathlib import Path

_STATIC = Path(__file__).with_name("static")

FILES = {"/": _STATIC / "index.html"} | {
    f"/console/{path.name}": path
    for path in _STATIC.iterdir()
    if path.suffix in (".js", ".css", ".svg")
}

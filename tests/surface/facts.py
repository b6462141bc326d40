"""Lists what users and plug-ins can reach, one fact to a line.

After a release, `python -m tests.surface.facts > tests/surface/released.txt` records it,
and widened.txt is emptied.
"""

import inspect
import json
import re
import tempfile
from importlib import import_module
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families

from gateway import cli, settings
from tests.support import scripted
from tests.support.accounts import connect
from tests.support.server import serving
from tests.support.wire import chat

# What docs/plugins.md shows or names. With no names, all that the module defines.
PUBLIC = {
    "backends.base": (),
    "backends.errors": (),
    "backends.spec": (),
    "backends.escaping": (),
    "backends.engine.runtime": (),
    "backends.engine.draws": ("Draw", "Drawn", "draw_on_host"),
    "backends.engine.generation": ("GenerationEngine",),
    "backends.engine.embedding": ("EmbeddingEngine",),
}
_WORDS = ("title", "description", "summary", "required", "properties")


def facts(server):
    chat(server, scripted.say("ok"))
    # Where two schemas share a name, FastAPI puts their modules' before it.
    document = re.sub(
        r"schemas__(?:\w+?__)*?([a-z]+(?:_[a-z]+)?)__(?=[A-Z])",
        r"\1.",
        server.http.get("/openapi.json").text,
    )
    yield from _routes(json.loads(document))
    for method, path in (("POST", "/"), ("POST", "/v2/rerank"), ("HEAD", "/health"), ("GET", "/")):
        yield f"route {method} {path} answers {server.http.request(method, path).status_code}"
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        if family.name.startswith("hearthgate_") and not family.name.endswith("_created"):
            for sample in family.samples[:1]:
                yield f"metric {family.name} {family.type} {sorted(sample.labels)}"
    with connect(server.folder) as store:
        columns = "SELECT t.name, c.name, c.type FROM sqlite_master t, pragma_table_info(t.name) c"
        yield from (f"column {' '.join(row)}" for row in store.execute(columns))
    yield from _commands("hearthgate", typer.main.get_command(cli.app))
    for name in ("ServerSettings", "ModelSettings", "ClusterSettings", "Defaults", "Prices"):
        for key, field in getattr(settings, name).model_fields.items():
            yield f"setting {name}.{key} = {field.default!r}"
    for module, names in PUBLIC.items():
        yield from _definitions(import_module(module), names)


def _routes(document):
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            name = f"route {method.upper()} {path}"
            yield f"{name} takes {_shape(route.get('requestBody'))}"
            yield f"{name} gives {_shape(route['responses']['200'])}"
            yield from (f"{name} has {_shape(each)}" for each in route.get("parameters", []))
    for name, schema in document["components"]["schemas"].items():
        for key, field in schema.get("properties", {}).items():
            need = "needs" if key in schema.get("required", []) else "may have"
            yield f"field {name} {need} {key} {_shape(field)}"


def _shape(schema):
    def bare(value):
        if isinstance(value, dict):
            return {key: bare(each) for key, each in sorted(value.items()) if key not in _WORDS}
        return sorted(map(bare, value), key=str) if isinstance(value, list) else value

    return json.dumps(bare(schema)).replace("#/components/schemas/", "").replace('"', "")


def _commands(name, command):
    yield f"command {name}"
    yield from (f"command {name} {flag}" for each in command.params for flag in each.opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


def _definitions(module, names):
    for name, value in vars(module).items():
        is_own = getattr(value, "__module__", None) == module.__name__ and name[0] != "_"
        if not (name in names if names else is_own):
            continue
        yield from _signature(f"{module.__name__}.{name}", value)
        for member, inner in vars(value).items() if inspect.isclass(value) else ():
            if member[0] != "_" and (inspect.isfunction(inner) or isinstance(inner, property)):
                yield from _signature(f"{module.__name__}.{name}.{member}", inner)


def _signature(name, value):
    """A caller goes on working while each argument keeps its place, and no new one is needed."""
    yield f"import {name}"
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return
    plain = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
    yield f"import {name} needs {[each.name for each in plain if each.default is each.empty]}"
    for at, each in enumerate(plain):
        place = "" if each.kind is each.KEYWORD_ONLY else f" {at}"
        yield f"import {name} takes {each.name}{place}"


if __name__ == "__main__":
    config = scripted.config("", 'aliases = ["chat"]')
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder), config) as running:
        print(*sorted(set(facts(running))), sep="\n")

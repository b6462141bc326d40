"""Resolves `$ref` within one JSON Schema document. Nothing is ever fetched."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from gateway.constraints import budget

Schema = Any
# Each reference is joined to one of these.
MAX_ID_CHARACTERS = 2048


class SchemaError(Exception):
    """The schema is malformed, or beyond a limit."""


class References:
    def __init__(self, root: Schema) -> None:
        self._named: dict[str, Schema] = {"": root}
        # The address that each object's own references are relative to, by the object's id.
        self._bases: dict[int, str] = {}
        # By the same id. Once found, a target stays so when flaws are taken out around it.
        self._targets: dict[int, Schema] = {}
        self._index(root, "")

    def target(self, node: dict[str, Any]) -> Schema:
        if id(node) not in self._targets:
            if not isinstance(found := self._find(node), dict | bool):
                raise SchemaError(f"`$ref` {node['$ref'][:100]!r} does not point at a schema")
            self._targets[id(node)] = found
        return self._targets[id(node)]

    def _find(self, node: dict[str, Any]) -> Any:
        reference = node["$ref"]
        with suppress(LookupError, ValueError, TypeError):
            base = self._bases.get(id(node), "")
            address = base + reference if reference.startswith("#") else urljoin(base, reference)
            if address in self._named:
                return self._named[address]
            document, _, pointer = address.partition("#")
            with suppress(LookupError):
                return _follow(self._named[document], pointer)
            # Many schemas give parts an id, and still point from the top.
            if reference.startswith("#"):
                return _follow(self._named[""], pointer)
        raise SchemaError(
            f"`$ref` {str(reference)[:100]!r} is not in the schema, and is not fetched"
        )

    def _index(self, node: Any, base: str) -> None:
        if isinstance(node, dict):
            budget.check()
            name = node.get("$id", node.get("id"))
            if isinstance(name, str):
                with suppress(ValueError):
                    address = base + name if name.startswith("#") else urljoin(base, name)
                    self._named.setdefault(address.rstrip("#"), node)
                    base = urldefrag(address).url
                if len(base) > MAX_ID_CHARACTERS:
                    raise SchemaError(f"an `$id` has over {MAX_ID_CHARACTERS} characters")
            if isinstance(node.get("$anchor"), str):
                self._named.setdefault(f"{base}#{node['$anchor']}", node)
            self._bases[id(node)] = base
        for child in (
            node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        ):
            if isinstance(child, dict | list):
                self._index(child, base)


def _follow(node: Any, pointer: str) -> Schema:
    if pointer and not pointer.startswith("/"):
        raise LookupError(pointer)
    for step in unquote(pointer).split("/")[1:]:
        node = node[
            int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")
        ]
    return node

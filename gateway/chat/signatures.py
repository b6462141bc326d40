"""Plainer forms of a request's tools, for a template that fails on some JSON schemas."""

import json
from collections.abc import Iterator
from typing import Any

from gateway.constraints import budget

Tools = list[dict[str, Any]]


def forms_of(tools: Tools) -> Iterator[Tools]:
    """From the exact one to one that any template takes. Each still has the whole schema."""
    yield tools
    yield [_with(tool, parameters=_plain(tool["function"]["parameters"])) for tool in tools]
    yield list(map(_described, budget.each(tools)))


class _PlainSchema(dict[str, Any]):
    """Whole when it is printed, but a template that asks for a keyword gets a simple answer."""

    def __getitem__(self, keyword: str) -> Any:
        value = super().__getitem__(keyword)
        if keyword == "type":
            kinds = value if isinstance(value, list) else [value]
            return next((kind for kind in kinds if kind != "null"), "string")
        if keyword == "default" and not isinstance(value, str):
            return json.dumps(value, ensure_ascii=False)
        return value

    def __missing__(self, keyword: str) -> Any:
        return {"description": "", "properties": {}, "required": []}[keyword]


def _plain(value: Any, *, is_schema: bool = True) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in budget.each(value)]
    if not isinstance(value, dict):
        return value
    items = budget.each(value.items())
    fields = {k: _plain(v, is_schema=not (is_schema and k == "properties")) for k, v in items}
    return _PlainSchema(fields) if is_schema else fields


def _described(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    schema = json.dumps(function["parameters"], ensure_ascii=False)
    description = f"{function['description']}\nIts arguments have this JSON schema: {schema}"
    empty = {"type": "object", "properties": {}, "required": []}
    return _with(tool, description=description.lstrip(), parameters=empty)


def _with(tool: dict[str, Any], **fields: Any) -> dict[str, Any]:
    return tool | {"function": tool["function"] | fields}

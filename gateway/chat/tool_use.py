"""What a request allows of tools, with the older `functions` form brought into today's."""

from dataclasses import dataclass
from typing import Any

from gateway.chat.formats.base import Offered, Tools
from gateway.constraints.builder import GrammarBuilder
from gateway.errors import APIError, quoted
from schemas.openai.tools import AllowedTools, Function, Name, NamedTool, ToolFields


@dataclass(frozen=True)
class ToolUse:
    # As the chat template takes them.
    declared: list[dict[str, Any]]
    callable: Tools
    # True if there are tools, even where none may be called.
    is_present: bool
    must_call: bool
    parallel: bool
    is_legacy: bool


def read_tool_use(body: ToolFields, builder: GrammarBuilder) -> ToolUse:
    if body.tools and body.functions:
        raise APIError("Send `tools` or the older `functions`, not both.", param="functions")
    field = "functions" if body.functions else "tools"
    functions = body.functions or [tool.function for tool in body.tools]
    positions: dict[str, int] = {}
    for position, function in enumerate(functions):
        if positions.setdefault(function.name, position) != position:
            raise APIError(f"`{field}` has two named {quoted(function.name)}.", param=field)
    mode, names = _read_choice(body, list(positions))
    offered = {
        n: _offer(functions[positions[n]], f"{field}[{positions[n]}]", builder) for n in names
    }
    return ToolUse(
        # A model that sees tools which it may not call keeps trying to.
        declared=list(map(_declare, functions)) if names else [],
        callable=offered,
        is_present=bool(functions),
        must_call=mode in ("required", "named"),
        parallel=body.parallel_tool_calls and mode != "named" and not body.functions,
        is_legacy=bool(body.functions),
    )


def _read_choice(body: ToolFields, declared: list[str]) -> tuple[str, list[str]]:
    param = "tool_choice" if body.tool_choice else "function_call"
    choice = body.tool_choice or body.function_call or "auto"
    mode: str
    if isinstance(choice, AllowedTools):
        subset = choice.allowed_tools
        mode, names = subset.mode, [tool.function.name for tool in subset.tools]
    elif isinstance(choice, NamedTool | Name):
        mode, names = "named", [choice.name if isinstance(choice, Name) else choice.function.name]
    else:
        mode, names = choice, [] if choice == "none" else declared
    for name in set(names) - set(declared):
        raise APIError(
            f"`{param}` names {quoted(name)}, which is not among the tools.", param=param
        )
    if mode == "required" and not names:
        raise APIError(f"`{param}` requires a call, but there are no `tools`.", param=param)
    return mode, names


def _parameters(function: Function) -> dict[str, Any]:
    return function.parameters or {"type": "object", "properties": {}}


def _declare(function: Function) -> dict[str, Any]:
    fields = {"name": function.name, "description": function.description or ""}
    return {"type": "function", "function": fields | {"parameters": _parameters(function)}}


def _offer(function: Function, param: str, builder: GrammarBuilder) -> Offered:
    schema = _parameters(function)
    if schema.get("type", "object") != "object":
        raise APIError(f'`{param}` must have parameters of type "object".', param=param)
    schema = schema | {"type": "object"}
    described = {key for key, value in schema.items() if value} - {"type", "title", "description"}
    if not described:
        schema["additionalProperties"] = False
    parameters = builder.read_schema(schema, param, function.strict)
    # An old draft drops what stands beside a reference, and arguments must be an object.
    parameters.root["type"] = "object"
    return Offered(function.name, parameters, param, function.strict)

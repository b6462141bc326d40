"""What a conversation allows of tools, as the template and the grammar need it."""

from dataclasses import dataclass
from typing import Any

from gateway.chat.conversation import Tool, ToolChoice
from gateway.chat.syntax.signature import Signature, Tools
from gateway.constraints.builder import GrammarBuilder
from gateway.constraints.flaws import legible
from gateway.constraints.input_rules import InputRules
from gateway.errors import GatewayError, quoted

_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class ToolUse:
    # As the chat template takes them.
    declared: list[dict[str, Any]]
    callable: Tools
    must_call: bool
    parallel: bool


def read_tool_use(tools: list[Tool], choice: ToolChoice, builder: GrammarBuilder) -> ToolUse:
    positions: dict[str, int] = {}
    for position, tool in enumerate(tools):
        if positions.setdefault(tool.name, position) != position:
            raise GatewayError(f"`tools` has two named {quoted(tool.name)}.", param="tools")
    names = _callable(choice, list(positions))
    is_shown = bool(names) or choice.always_lists
    return ToolUse(
        # A model that sees tools which it may not call keeps trying to.
        declared=[declare(tool) for tool in tools if tool.is_listed and is_shown],
        callable={n: _offer(tools[positions[n]], f"tools[{positions[n]}]", builder) for n in names},
        must_call=choice.mode in ("required", "named"),
        parallel=choice.parallel and choice.mode != "named",
    )


def _callable(choice: ToolChoice, declared: list[str]) -> list[str]:
    names = [] if choice.mode == "none" else choice.names or declared
    for name in set(names) - set(declared):
        message = f"`tool_choice` names {quoted(name)}, which is not among the tools."
        raise GatewayError(message, param="tool_choice")
    if choice.mode == "required" and not names:
        message = "`tool_choice` requires a call, but there are no `tools`."
        raise GatewayError(message, param="tool_choice")
    return names


def _parameters(tool: Tool) -> Any:
    return tool.parameters or _NO_PARAMETERS


def declare(tool: Tool) -> dict[str, Any]:
    schema = _parameters(tool)
    fields = {"name": tool.name, "description": tool.description or ""}
    shown = legible(schema if isinstance(schema, dict) else _NO_PARAMETERS)
    return {"type": "function", "function": fields | {"parameters": shown}}


def _offer(tool: Tool, param: str, builder: GrammarBuilder) -> Signature:
    param = tool.param or param
    parameters = builder.read_parameters(_parameters(tool), param, tool.strict)
    text = InputRules(tool.grammar, param, builder) if tool.grammar else None
    return Signature(tool.name, parameters, param, tool.strict, text)

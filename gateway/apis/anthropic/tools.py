"""Which of a request's tools the model gets, and whether it must call one."""

from collections.abc import Iterator

from gateway.chat.conversation import Tool, ToolChoice
from gateway.constraints import budget
from gateway.errors import GatewayError, quoted
from schemas.anthropic.blocks import Block
from schemas.anthropic.requests import MessagesPrompt
from schemas.openai.tools import MAX_TOOLS


def decode_tools(body: MessagesPrompt) -> list[Tool]:
    """A deferred tool stays out of the prompt until the conversation has brought it in."""
    known = {tool.name: tool for tool in body.tools}
    # Anthropic's own search is left out, so nothing would ever bring them in.
    defers = not any(tool.type.startswith("tool_search_tool") for tool in body.tools)
    first = [tool for tool in body.tools if not (defers and tool.defer_loading)]
    is_offered = {tool.name: True for tool in first}
    for block in _blocks(body):
        if block.type == "tool_reference":
            is_offered[block.tool_name] = True
        elif block.type in ("tool_addition", "tool_removal") and block.tool:
            is_offered[block.tool.tool_name] = block.type == "tool_addition"
            if definition := block.tool.definition:
                known[definition.name] = definition
    if body.tool_choice.type == "tool":
        is_offered[body.tool_choice.name] = True
    tools = [known[name] for name in is_offered if is_offered[name] and name in known]
    if len(tools) > MAX_TOOLS:
        raise GatewayError(f"`tools` and `messages` offer over {MAX_TOOLS} tools.", param="tools")
    return [
        Tool(tool.name, tool.description, tool.input_schema, tool.strict)
        for tool in tools
        if tool.type == "custom"
    ]


def omitted_tools(body: MessagesPrompt) -> set[str]:
    """The types of those that Anthropic's servers run, or whose schemas only its models know."""
    return {tool.type for tool in body.tools} - {"custom"}


def decode_tool_choice(body: MessagesPrompt) -> ToolChoice:
    choice, parallel = body.tool_choice, not body.tool_choice.disable_parallel_tool_use
    if choice.type == "auto" or choice.type == "none":
        return ToolChoice(choice.type, None, parallel)
    forced = [tool for tool in body.tools if choice.type == "any" or tool.name == choice.name]
    if forced and all(tool.type != "custom" for tool in forced):
        message = (
            f"`tool_choice` forces a tool of type {quoted(forced[0].type)}, which only "
            "Anthropic's service has. Offer a tool with an `input_schema` instead."
        )
        raise GatewayError(message, param="tool_choice", code="unsupported_parameter")
    if choice.type == "any":
        return ToolChoice("required", None, parallel)
    return ToolChoice("named", [choice.name], parallel)


def _blocks(body: MessagesPrompt) -> Iterator[Block]:
    for turn in budget.each(body.messages):
        for block in budget.each(turn.content):
            yield block
            yield from budget.each(block.content)

"""From a chat request to a conversation. The older `functions` become tools."""

from typing import get_args

from gateway.apis.openai.constraints import decode_output
from gateway.apis.sampling import decode_settings
from gateway.chat.conversation import (
    Conversation,
    Message,
    Part,
    Reasoning,
    Role,
    Text,
    Tool,
    ToolCall,
    ToolChoice,
)
from gateway.constraints import budget
from gateway.errors import GatewayError
from schemas.openai import chat
from schemas.openai.tools import AllowedTools, Function, Name, NamedTool, ToolFields

_ROLES: dict[str, Role] = {
    **{role: role for role in get_args(Role)},
    "developer": "system",
    "function": "tool",
}


def decode_chat(body: chat.ChatRequest) -> Conversation:
    conversation = decode_prompt(body)
    conversation.settings = decode_settings(body, body.top_logprobs if body.logprobs else None)
    conversation.prediction = body.prediction.text if body.prediction else ""
    return conversation


def decode_prompt(body: chat.ChatPrompt) -> Conversation:
    if body.tools and body.functions:
        raise GatewayError("Send `tools` or the older `functions`, not both.", param="functions")
    return Conversation(
        messages=list(map(_message, budget.each(body.messages))),
        tools=list(map(decode_tool, body.functions or [tool.function for tool in body.tools])),
        tool_choice=_tool_choice(body),
        output=decode_output(body),
        reasoning_effort=body.reasoning_effort,
        template_options=body.chat_template_kwargs,
    )


def decode_tool(function: Function) -> Tool:
    return Tool(function.name, function.description, function.parameters, function.strict)


def names_for(body: ToolFields) -> dict[str, str]:
    """For errors: the older names of fields, where the request used them."""
    names = {"tools": "functions"} if body.functions else {}
    return names if body.tool_choice else names | {"tool_choice": "function_call"}


def _message(message: chat.Message) -> Message:
    thought = message.reasoning if message.reasoning_content is None else message.reasoning_content
    parts: list[Part] = [] if thought is None else [Reasoning(thought)]
    parts.append(Text(message.text))
    older = [chat.ToolCall(function=message.function_call)] if message.function_call else []
    for call in message.tool_calls or older:
        parts.append(ToolCall(call.id, call.function.name, call.function.arguments))
    return Message(_ROLES[message.role], parts, message.name, message.tool_call_id)


def _tool_choice(body: ToolFields) -> ToolChoice:
    choice = body.tool_choice or body.function_call or "auto"
    parallel = body.parallel_tool_calls and not body.functions
    if isinstance(choice, AllowedTools):
        subset = choice.allowed_tools
        return ToolChoice(subset.mode, [tool.function.name for tool in subset.tools], parallel)
    if isinstance(choice, NamedTool | Name):
        name = choice.name if isinstance(choice, Name) else choice.function.name
        return ToolChoice("named", [name], parallel)
    return ToolChoice(choice, None, parallel)

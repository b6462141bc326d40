"""From a chat request to a conversation. The older `functions` become tools."""

from typing import get_args

from gateway.apis.openai.constraints import decode_output
from gateway.apis.sampling import decode_settings
from gateway.chat.conversation import (
    Conversation,
    Image,
    Message,
    Part,
    Reasoning,
    Role,
    Text,
    ThinkingLimits,
    Tool,
    ToolCall,
    ToolChoice,
    joined,
)
from gateway.chat.custom_tools import custom_call, custom_tool
from gateway.constraints import budget
from gateway.constraints.input_grammar import InputGrammar
from gateway.errors import GatewayError
from schemas.openai import chat, tools
from schemas.openai.thinking import ThinkingFields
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
    conversation.thinking = decode_thinking(body)
    return conversation


def decode_prompt(body: chat.ChatPrompt) -> Conversation:
    if body.tools and body.functions:
        raise GatewayError("Send `tools` or the older `functions`, not both.", param="functions")
    if body.continue_final_message:
        _check_continuation(body)
    return Conversation(
        messages=[_message(*each) for each in enumerate(budget.each(body.messages))],
        tools=[*map(decode_tool, body.functions), *map(_tool, body.tools)],
        tool_choice=_tool_choice(body),
        output=decode_output(body),
        reasoning_effort=body.reasoning_effort,
        template_options=body.chat_template_kwargs,
        continue_last=body.continue_final_message,
        open_reply=body.add_generation_prompt and not body.continue_final_message,
    )


def decode_thinking(body: ThinkingFields) -> ThinkingLimits:
    budgets = (
        body.thinking_token_budget,
        body.reasoning_budget_tokens,
        body.thinking_budget_tokens,
        body.thinking_budget,
        body.thinking.budget_tokens if body.thinking else None,
        body.reasoning.max_tokens if body.reasoning else None,
    )
    return ThinkingLimits(
        budget=next((each for each in budgets if each is not None), None),
        keep_answer_room=body.keep_answer_room,
        loop_guard=body.loop_guard,
        closing_words=body.reasoning_budget_message,
    )


def decode_tool(function: Function) -> Tool:
    return Tool(function.name, function.description, function.parameters, function.strict)


def names_for(body: ToolFields) -> dict[str, str]:
    """For errors: the older names of fields, where the request used them."""
    names = {"tools": "functions"} if body.functions else {}
    return names if body.tool_choice else names | {"tool_choice": "function_call"}


def _tool(tool: tools.Tool) -> Tool:
    if tool.type == "function" and tool.function:
        return decode_tool(tool.function)
    assert tool.custom is not None
    given = tool.custom.format.grammar
    grammar = InputGrammar(given.syntax, given.definition) if given else None
    return custom_tool(tool.custom.name, tool.custom.description, grammar)


def _call(call: chat.ToolCall) -> ToolCall:
    if call.type == "function" and call.function:
        return ToolCall(call.id, call.function.name, call.function.arguments)
    assert call.custom is not None
    return custom_call(call.id, call.custom.name, call.custom.input)


def _check_continuation(body: chat.ChatPrompt) -> None:
    param, last = "continue_final_message", body.messages[-1] if body.messages else None
    if body.add_generation_prompt and "add_generation_prompt" in body.model_fields_set:
        raise GatewayError(
            f"`{param}` and `add_generation_prompt` cannot both be true.", param=param
        )
    if not last or last.role != "assistant" or last.tool_calls or last.function_call:
        message = f"`{param}` needs a last message that is the assistant's and has no tool calls."
        raise GatewayError(message, param=param)


def _message(position: int, message: chat.Message) -> Message:
    thought = message.reasoning if message.reasoning_content is None else message.reasoning_content
    parts: list[Part] = [] if thought is None else [Reasoning(thought)]
    given = enumerate(message.content or [])
    content = joined(_piece(part, f"messages[{position}].content[{at}]") for at, part in given)
    parts += content or [Text(message.refusal or "")]
    older = [chat.ToolCall(function=message.function_call)] if message.function_call else []
    parts += map(_call, message.tool_calls or older)
    return Message(_ROLES[message.role], parts, message.name, message.tool_call_id)


def _piece(part: chat.ContentPart, param: str) -> str | Image:
    if part.type == "image_url" and part.image_url:
        return Image(param, part.image_url.url, detail=part.image_url.detail)
    return part.text + part.refusal


def _tool_choice(body: ToolFields) -> ToolChoice:
    choice = body.tool_choice or body.function_call or "auto"
    parallel = body.parallel_tool_calls and not body.functions
    if isinstance(choice, AllowedTools):
        subset = choice.allowed_tools
        return ToolChoice(subset.mode, [tool.name for tool in subset.tools], parallel)
    if isinstance(choice, NamedTool | Name):
        return ToolChoice("named", [choice.name], parallel)
    return ToolChoice(choice, None, parallel)

"""From a request for a message to a conversation."""

from gateway.apis.anthropic.history import decode_messages
from gateway.apis.anthropic.tools import decode_tool_choice, decode_tools
from gateway.chat.conversation import Conversation, GenerationSettings, ThinkingLimits
from gateway.constraints.answer import OutputFormat
from gateway.errors import GatewayError
from schemas.anthropic.requests import MessagesPrompt, MessagesRequest


def decode_request(body: MessagesRequest, is_upstream: bool) -> Conversation:
    conversation = decode_prompt(body, is_upstream)
    conversation.settings = GenerationSettings(
        sampling=body.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True),
        max_tokens=body.max_tokens,
        stop=[each for each in body.stop_sequences if each],
        stream=body.stream,
    )
    return conversation


def decode_prompt(body: MessagesPrompt, is_upstream: bool) -> Conversation:
    messages = decode_messages(body)
    last = messages[-1] if messages and messages[-1].role == "assistant" else None
    if last and not (last.text or last.images or last.calls):
        messages.pop()
    if not messages:
        raise GatewayError("`messages` has no text.", param="messages")
    is_prefill = bool(last and last.text and not last.calls)
    return Conversation(
        messages=messages,
        tools=decode_tools(body),
        tool_choice=decode_tool_choice(body),
        output=_output(body),
        reasoning_effort=_effort(body, is_upstream),
        thinking=ThinkingLimits(budget=body.thinking.budget_tokens if body.thinking else None),
        continue_last=is_prefill,
        open_reply=not is_prefill,
    )


def wants_thinking(body: MessagesPrompt) -> bool:
    return body.thinking.type != "disabled" if body.thinking else bool(body.output_config.effort)


def _effort(body: MessagesPrompt, is_upstream: bool) -> str | None:
    if wants_thinking(body):
        return body.output_config.effort or "medium"
    # An upstream whose model cannot think may refuse any effort, so it hears only of a wish.
    return None if is_upstream and not body.thinking else "none"


def _output(body: MessagesPrompt) -> OutputFormat | None:
    if form := body.output_config.format:
        return OutputFormat("json", form.schema_, "output_config.format")
    older = body.output_format
    return OutputFormat("json", older.schema_, "output_format") if older else None

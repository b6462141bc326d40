"""From the system prompt and the turns of a request to a conversation's messages."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from gateway.apis.anthropic.signatures import thought_in
from gateway.chat.conversation import Message, Part, Reasoning, Text, ToolCall
from gateway.constraints import budget
from gateway.errors import GatewayError, quoted
from schemas.anthropic.blocks import Block, DocumentSource
from schemas.anthropic.requests import MessagesPrompt, Turn

# Claude Code opens with this line. It differs between conversations, which then share no cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# What Anthropic's own servers did, in a conversation that began there.
_SERVERS_WORK = re.compile(r"redacted_thinking|fallback|mcp_tool_listing|\w+_tool_(use|result)")

# A block, and where in the request it is.
Placed = tuple[Block, str]


def decode_messages(body: MessagesPrompt) -> list[Message]:
    texts = map(_text, _placed(body.system, "system"))
    system = _joined(_BILLING_LINE.sub("", text) for text in texts)
    messages = [Message("system", [Text(system)])] if system else []
    # Turns of one role that follow each other are one turn.
    for role, turns in groupby(_standing(body.messages), lambda each: each[1].role):
        blocks = [b for at, turn in turns for b in _placed(turn.content, f"messages[{at}].content")]
        if role == "assistant":
            messages.append(Message(role, list(_said(blocks))))
            continue
        results = [_result(*each) for each in blocks if each[0].type == "tool_result"]
        text = _joined(_text(each) for each in blocks if each[0].type != "tool_result")
        messages += results
        if text or (role == "user" and not results):
            messages.append(Message(role, [Text(text)]))
    return messages


def _standing(turns: list[Turn]) -> Iterator[tuple[int, Turn]]:
    asked = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    for at, turn in enumerate(budget.each(turns)):
        if not (turn.role == "system" and turn.clear_at == "next_user_message" and at < asked):
            yield at, turn


def _said(blocks: list[Placed]) -> Iterator[Part]:
    for block, place in budget.each(blocks):
        if block.type == "tool_use":
            yield ToolCall(block.id, block.name, block.input)
        elif block.type == "thinking":
            if thought := block.thinking or thought_in(block.signature):
                yield Reasoning(thought)
        elif not _SERVERS_WORK.fullmatch(block.type):
            yield Text(_text((block, place)))


def _result(result: Block, place: str) -> Message:
    text = _joined(map(_text_or_note, _placed(result.content, f"{place}.content")))
    # Templates have no other way to tell a model that its call failed.
    if result.is_error and "error" not in text[:20].lower():
        text = f"Error: {text}"
    return Message("tool", [Text(text)], call_id=result.tool_use_id)


def _text_or_note(placed: Placed) -> str:
    """An agent cannot take a tool's result back, so a refusal would end its conversation."""
    if (text := _read(*placed, _text_or_note)) is None:
        return f"[The tool's {placed[0].type[:40]} is left out, as this model reads only text.]"
    return text


def _text(placed: Placed) -> str:
    block, place = placed
    if (text := _read(block, place, _text)) is None:
        message = f"`{place}` is a block of type {quoted(block.type)}, and only text can be read."
        raise GatewayError(f"{message} Leave it out.", param=place, code="unsupported_parameter")
    return text


def _read(block: Block, place: str, read_inner: Callable[[Placed], str]) -> str | None:
    """None for a block that is not text."""
    match block.type, block.source:
        case "text", _:
            return block.text
        case "tool_reference", _:
            return f"The tool {block.tool_name} is available."
        case "tool_addition" | "tool_removal", _ if block.tool:
            state = "now" if block.type == "tool_addition" else "no longer"
            return f"The tool {block.tool.tool_name} is {state} available."
        case "document", DocumentSource(type="text", data=data):
            return _joined([block.title, block.context, data])
        case "document", DocumentSource(type="content", content=content):
            texts = map(read_inner, _placed(content, f"{place}.source.content"))
            return _joined([block.title, block.context, *texts])
        case "search_result", str(source):
            texts = map(read_inner, _placed(block.content, f"{place}.content"))
            return _joined([block.title, source, *texts])
    return None


def _placed(blocks: list[Block], place: str) -> Iterator[Placed]:
    return ((block, f"{place}[{at}]") for at, block in enumerate(budget.each(blocks)))


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))

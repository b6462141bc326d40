"""From the system prompt and the turns of a request to a conversation's messages."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from gateway.apis.anthropic.signatures import thought_in
from gateway.chat.conversation import Image, Message, Part, Reasoning, Text, ToolCall, joined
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
Pieces = list[str | Image]


def decode_messages(body: MessagesPrompt) -> list[Message]:
    pieces = _all(_placed(body.system, "system"), _read_or_refuse)
    system = _parts(_BILLING_LINE.sub("", p) if isinstance(p, str) else p for p in pieces)
    messages = [Message("system", system)] if system else []
    # Turns of one role that follow each other are one turn.
    for role, turns in groupby(_standing(body.messages), lambda each: each[1].role):
        blocks = [b for at, turn in turns for b in _placed(turn.content, f"messages[{at}].content")]
        if role == "assistant":
            messages.append(Message(role, list(_said(blocks))))
            continue
        results = [_result(*each) for each in blocks if each[0].type == "tool_result"]
        own = _parts(_all((b for b in blocks if b[0].type != "tool_result"), _read_or_refuse))
        messages += results
        if own or (role == "user" and not results):
            messages.append(Message(role, own or [Text("")]))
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
            yield from _parts(_read_or_refuse((block, place)))


def _result(result: Block, place: str) -> Message:
    pieces = _all(_placed(result.content, f"{place}.content"), _read_or_note)
    at, text = next(((at, p) for at, p in enumerate(pieces) if p and isinstance(p, str)), (0, ""))
    # Templates have no other way to tell a model that its call failed.
    if result.is_error and "error" not in text[:20].lower():
        pieces[at : at + bool(text)] = [f"Error: {text}"]
    return Message("tool", _parts(pieces), call_id=result.tool_use_id)


def _read_or_note(placed: Placed) -> Pieces:
    """An agent cannot take a tool's result back, so a refusal would end its conversation."""
    if (pieces := _read(*placed, _read_or_note)) is None:
        return [f"[The tool's {placed[0].type[:40]} is left out, as this model cannot read it.]"]
    return pieces


def _read_or_refuse(placed: Placed) -> Pieces:
    block, place = placed
    if (pieces := _read(block, place, _read_or_refuse)) is None:
        kind = f"`{place}` is a block of type {quoted(block.type)}"
        message = f"{kind}, and only text and images can be read. Leave it out."
        raise GatewayError(message, param=place, code="unsupported_parameter")
    return pieces


def _read(block: Block, place: str, read_inner: Callable[[Placed], Pieces]) -> Pieces | None:
    """None for a block that is neither text nor an image."""
    match block.type, block.source:
        case "text", _:
            return [block.text]
        case "image", DocumentSource(type="base64", data=data):
            return [Image.from_base64(place, data)]
        case "image", DocumentSource(url=url, file_id=file_id):
            return [Image(place, url, file_id)]
        case "tool_reference", _:
            return [f"The tool {block.tool_name} is available."]
        case "tool_addition" | "tool_removal", _ if block.tool:
            state = "now" if block.type == "tool_addition" else "no longer"
            return [f"The tool {block.tool.tool_name} is {state} available."]
        case "document", DocumentSource(type="text", data=data):
            return [block.title, block.context, data]
        case "document", DocumentSource(type="content", content=content):
            inner = _all(_placed(content, f"{place}.source.content"), read_inner)
            return [block.title, block.context, *inner]
        case "search_result", str(source):
            inner = _all(_placed(block.content, f"{place}.content"), read_inner)
            return [block.title, source, *inner]
    return None


def _placed(blocks: list[Block], place: str) -> Iterator[Placed]:
    return ((block, f"{place}[{at}]") for at, block in enumerate(budget.each(blocks)))


def _all(blocks: Iterable[Placed], read: Callable[[Placed], Pieces]) -> Pieces:
    return [piece for block in blocks for piece in read(block)]


def _parts(pieces: Iterable[str | Image]) -> list[Part]:
    return [*joined(pieces, "\n\n")]

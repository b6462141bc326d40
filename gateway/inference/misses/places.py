"""Finds the message or tool in which a chat's prompt parted from an earlier one."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from msgspec import json

from gateway.chat.conversation import Conversation, Message, Tool
from gateway.chat.image_marks import MARK
from gateway.inference.misses.history import Prompt, common_length
from schemas.common import Parting

# A message is looked for by this much of its end.
_TAIL = 32
# Each search that fails has read the whole prompt.
_MOST_FAILURES = 4


class _Span(NamedTuple):
    message: int
    start: int
    end: int


def tool_hashes(tools: Sequence[Tool]) -> tuple[int, ...]:
    return tuple(hash(json.encode(tool)) for tool in tools)


def locate(token: int, prompt: Prompt, earlier: Prompt, conversation: Conversation) -> Parting:
    """What a template writes before a message counts as part of that message."""
    at, span = common_length(prompt.text, earlier.text), None
    for each in _spans_backwards(prompt.text, conversation.messages):
        if each.end < at:
            break
        span = each
    pairs = zip_longest(prompt.tool_hashes, earlier.tool_hashes)
    tool = next((index for index, (new, old) in enumerate(pairs) if new != old), None)
    # Tools are often written straight after the system message, so its end may be their start.
    if tool is not None and not (span and span.start <= at < span.end):
        return Parting(token=token, tool=tool)
    if span is None:
        return Parting(token=token)
    message = conversation.messages[span.message]
    indent = len(message.text) - len(message.text.lstrip())
    character = at - span.start + indent if at >= span.start and not message.calls else None
    parting = Parting(token=token, message=span.message, role=message.role, character=character)
    return parting if character is None else _among_images(parting, message.text, character)


def _among_images(parting: Parting, text: str, at: int) -> Parting:
    """Images stand in the text as marks, which the caller knows nothing of."""
    begun = [mark for mark in MARK.finditer(text) if mark.start() <= at]
    if begun and at < begun[-1].end():
        parting.image, parting.character = len(begun) - 1, None
    else:
        parting.character = at - sum(len(mark[0]) for mark in begun)
    return parting


def _spans_backwards(text: str, messages: Sequence[Message]) -> Iterator[_Span]:
    """From the end, since a short message could also be found in the text of a long early one."""
    limit, failures = len(text), 0
    for index, message in reversed([*enumerate(messages)]):
        calls = message.calls
        if not (own := calls[0].name if calls else message.text.strip()):
            continue
        if (found := text.rfind(tail := own[-_TAIL:], 0, limit)) < 0:
            if (failures := failures + 1) == _MOST_FAILURES:
                return
            continue
        end = found + len(tail)
        # Each template spells arguments in its own way, so calls reach up to the next message.
        yield _Span(index, start := max(0, end - len(own)), limit - 1 if calls else end)
        limit = start

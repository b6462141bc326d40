"""The `context` of /api/generate: the conversation so far, as a list of numbers.

Ollama puts token ids there. These are the messages instead, so that they go through the template
again, lose whole turns when they overflow, and mean the same to a fallback or an upstream.
"""

import struct

import msgspec

from gateway.chat.conversation import Message, Text
from gateway.chat.json_text import read_json
from gateway.constraints import budget
from gateway.errors import GatewayError

# Three bytes make a number that fits any client's integers, and are about one token's worth.
_WIDTH = 3


def pack(messages: list[Message], dropped: int) -> list[int]:
    """The oldest `dropped` of the turns' messages did not fit, and would only make it grow."""
    instructions = "".join(each.text for each in messages if each.role == "system")
    turns = [each.text for each in messages if each.role != "system"]
    data = msgspec.json.encode([instructions, *turns[dropped:]])
    data += b" " * (-len(data) % _WIDTH)
    words = bytearray(len(data) // _WIDTH * 4)
    for at in range(_WIDTH):
        words[at::4] = data[at::_WIDTH]
    return list(struct.unpack(f"<{len(words) // 4}I", words))


def unpack(context: list[int]) -> tuple[str, list[Message]]:
    """The instructions, and the turns."""
    if not context:
        return "", []
    try:
        data = bytearray(struct.pack(f"<{len(context)}I", *context))
        del data[_WIDTH::4]
        instructions, *texts = msgspec.convert(read_json(bytes(data)), list[str])
    except (struct.error, ValueError):
        message = "`context` is not one that this server gave. Leave it out to start anew."
        raise GatewayError(message, param="context") from None
    return instructions, [
        Message("assistant" if at % 2 else "user", [Text(text)])
        for at, text in enumerate(budget.each(texts))
    ]

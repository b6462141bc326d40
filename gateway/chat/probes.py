"""Sample conversations, with which to find out what a chat template does.

A shape has a letter for each message: `s`ystem, `u`ser, `a`nswer, `e`mpty answer, `r`esult, and
for an assistant's calls, `c` for one, `p` for two in parallel, and `t` for text and a call.
"""

from typing import Any

from gateway.chat.formats.generic import Messages

NAME, DESCRIPTION = "look_outside", "Opens a window."
_ROLES = {"s": "system", "u": "user", "r": "tool"}


def sample_tools(description: str = DESCRIPTION) -> list[dict[str, Any]]:
    properties = {"side": {"type": "string", "description": description}}
    parameters = {"type": "object", "properties": properties, "required": ["side"]}
    function = {"name": NAME, "description": description, "parameters": parameters}
    return [{"type": "function", "function": function}]


def sample(shape: str) -> tuple[Messages, list[str]]:
    """The messages, and the words that they hold, in order."""
    messages: Messages = []
    words: list[str] = []
    waiting: list[str] = []

    def word() -> str:
        # As long as the id of a call has to be for Mistral.
        words.append(f"Sample{len(words):03}")
        return words[-1]

    for letter in shape:
        content = "" if letter in "ecp" else word()
        message: dict[str, Any] = {"role": _ROLES.get(letter, "assistant"), "content": content}
        if letter in "cpt":
            values = [word() for _ in range(1 + (letter == "p"))]
            waiting = [value.lower() for value in values]
            message["tool_calls"] = [sample_call(each.lower(), {"side": each}) for each in values]
        elif letter == "r":
            message["tool_call_id"] = waiting.pop(0) if waiting else "abcde1234"
        messages.append(message)
    return messages, words


def sample_call(call_id: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": NAME, "arguments": arguments}}


def has_in_order(prompt: str, words: list[str]) -> bool:
    is_whole = all(prompt.count(word) == 1 for word in words)
    return is_whole and words == sorted(words, key=prompt.index)

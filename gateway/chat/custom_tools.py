"""Tools that take text. Models know only functions, so to them the text is the one argument."""

import json
import re

from gateway.chat.conversation import Tool, ToolCall
from gateway.chat.json_text import read_json
from gateway.constraints.input_grammar import InputGrammar

INPUT = "input"

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
_CUT_OPENING = re.compile(r'\s*\{\s*"?\w*"?[\s:]*')
# Room for any spacing that a grammar allows.
_LONGEST_OPENING = 256
_LONGEST_ESCAPE = len(r"\ud83d\ude00")
# Whole characters of a JSON string. The first half of a surrogate pair waits for the second.
_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r"|\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4}|(?=[^\\]|\\[^u])))*+"
)


def custom_tool(name: str, description: str | None, grammar: InputGrammar | None) -> Tool:
    about = "The tool's whole input, as text."
    if grammar:
        kind = "Lark grammar" if grammar.syntax == "lark" else "regular expression"
        about += f" It must match this {kind}:\n{grammar.definition}"
    parameters = {
        "type": "object",
        "properties": {INPUT: {"type": "string", "description": about}},
        "required": [INPUT],
        "additionalProperties": False,
    }
    return Tool(name, description, parameters, is_custom=True, grammar=grammar)


def custom_call(id_: str | None, name: str, text: str) -> ToolCall:
    return ToolCall(id_, name, {INPUT: text})


class InputReader:
    """Takes the text out of a call's JSON arguments as they arrive."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._is_inside = self._has_strayed = False

    def feed(self, arguments: str) -> str:
        self._held.append(arguments)
        if self._has_strayed:
            return ""
        held = "".join(self._held)
        if not self._is_inside:
            if not (opening := _OPENING.match(held)):
                self._has_strayed = len(held) > _LONGEST_OPENING
                return ""
            held, self._is_inside = held[opening.end() :], True
        whole = _CHARACTERS.match(held)
        assert whole is not None
        self._held = [held[whole.end() :]]
        self._has_strayed = len(self._held[0]) >= _LONGEST_ESCAPE
        return _decode(whole[0])

    def finish(self) -> str:
        """What an upstream, which no grammar holds, wrote in place of such a string."""
        held = "".join(self._held)
        if self._is_inside:
            return held if self._has_strayed and not held.startswith('"') else ""
        try:
            arguments = read_json(held.encode())
        except ValueError:
            return "" if _CUT_OPENING.fullmatch(held) else held
        text = arguments.get(INPUT) if isinstance(arguments, dict) else None
        return text if isinstance(text, str) else held


def _decode(characters: str) -> str:
    text: str = json.loads(f'"{characters}"', strict=False)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def whole_input(arguments: str) -> str:
    reader = InputReader()
    return reader.feed(arguments) + reader.finish()

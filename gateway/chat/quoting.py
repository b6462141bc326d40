"""Keeps what a caller wrote from being read as the structure of a prompt.

Where the structure is made of tokens, `backends.escaping` keeps the text exactly as it was. Where
it is plain text, the model can tell the two apart only if they differ, so a mark that would close
the text's own frame gets a backslash: `<\\/tool_response>`.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

from backends.base import Vocabulary
from backends.escaping import BREAK, Escaper, any_of, sub_in_slices
from gateway.chat.abilities import Trial
from gateway.chat.frames import find_frames
from gateway.chat.history import split_thought
from gateway.chat.template import SPELLED_BREAK
from gateway.constraints import budget

Quote = Callable[[str], str]

_LONGEST_MARK = 256
# Templates write names and ids with no quoting, in JSON, XML and Python alike.
_NOT_IN_NAMES = re.compile(r"""[\x00-\x1f"'`\\<>(){},=]+""")
_DELETION = re.compile(r"""replace\(\s*(['"])([^'"\\]+)\1\s*,\s*(?:''|"")\s*\)""")
# Some vocabularies, Gemma's among them, have a token for each of these to shorten web pages.
_HTML = re.compile(
    r"</?(a|b|bbox|blockquote|body|br|caption|code|div|em|footer|h[1-6r]|head|html|i|iframe|img"
    r"|li|ol|p|pre|s|span|strong|su[bp]|table|tbody|t[dhr]|tfoot|thead|ul?) ?/?>"
)


def reserved(vocabulary: Vocabulary, template: str = "") -> list[str]:
    """The tokens that only a template may write. HTML is for anyone, unless the template has it."""
    tags = (tag for tag in vocabulary.tags if tag in template or not _HTML.fullmatch(tag))
    return [*vocabulary.control_tokens, *tags]


class Quoter:
    def __init__(self, source: str, escaper: Escaper, tags: tuple[str, str], trial: Trial) -> None:
        """`tags` are those that open and close a thought."""
        self._escaper = escaper
        self._frames = frames = find_frames(trial, escaper)
        self._opener, self._closer = tags
        self._deleted = {word for _, word in _DELETION.findall(source)}
        turn = frames.turn - {self._opener, self._closer}
        self._turn = self._quote(turn)
        # Results often stand in a user's turn, where a user could otherwise write one.
        self._turn_beside_tools = self._quote(
            turn | {mark for mark in frames.result if "tool" in mark.lower()}
        )
        self._thought = self._quote(turn | frames.thought)
        self._argument = self._quote(turn | frames.argument)
        self._result = self._quote(turn | frames.result - {self._closer})
        self._description = self._quote(turn | frames.description)

    def message(self, message: dict[str, Any], *, has_tools: bool) -> dict[str, Any]:
        fields: dict[str, Callable[[Any], Any]] = {
            "role": str,
            "content": self._content(message, has_tools),
            "reasoning_content": self._thought,
            "name": self._name,
            "tool_call_id": self._name,
            "tool_calls": lambda calls: [self._call(call) for call in budget.each(calls)],
        }
        return {key: fields[key](value) for key, value in message.items()}

    def tools(self, tools: Any) -> Any:
        return _each_text(tools, self._description, self._description)

    def value(self, value: Any) -> Any:
        return _each_text(value, self._turn, self._turn)

    def _content(self, message: dict[str, Any], has_tools: bool) -> Quote:
        if message["role"] == "tool":
            return self._result
        if message["role"] == "assistant" and not message.get("reasoning_content"):
            return self._replayed
        return self._turn_beside_tools if has_tools and message["role"] == "user" else self._turn

    def _replayed(self, text: str) -> str:
        """A client may send a reply back with its thought, and that thought's tags are real."""
        if not (split := split_thought(text, self._opener, self._closer)):
            return self._turn(text)
        opener, thought, closer, answer = split
        return opener + self._turn(thought) + closer + self._turn(answer)

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        key = self._name if self._frames.has_bare_keys else self._argument
        quoted = _each_text(self._without_bare_quotes(arguments), key, self._argument)
        function = {"name": self._name(name), "arguments": quoted}
        return call | {"id": self._name(call["id"]), "function": function}

    def _name(self, text: str) -> str:
        return self._turn(_NOT_IN_NAMES.sub(lambda found: quote(found[0]), text))

    def _without_bare_quotes(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if not (mark := self._frames.bare_quote):
            return arguments
        escapes = str.maketrans({"\\": "\\\\", mark: f"\\{mark}"})
        return {k: v.translate(escapes) if isinstance(v, str) else v for k, v in arguments.items()}

    def _quote(self, marks: Iterable[str]) -> Quote:
        # A model would take </TOOL_RESPONSE > for the same mark.
        stems = any_of(mark.removesuffix(">") for mark in marks)
        opening = re.compile(rf"(?={stems}(?:(?<!\w)|(?![\w:-]))).", re.DOTALL | re.IGNORECASE)
        return lambda text: self._escape(sub_in_slices(opening, r"\g<0>\\", text, _LONGEST_MARK))

    def _escape(self, text: str) -> str:
        text = self._escaper.escape(text)
        # Templates cut a text at the closer, even where it is no token.
        for word in filter(None, (self._closer, SPELLED_BREAK)):
            text = text.replace(word, word[0] + BREAK + word[1:])
        # Deleting a word, as SmolLM3's template does "/think", could join two halves of a token.
        if any(word in text for word in self._deleted):
            text = text.replace("<", f"<{BREAK}").replace("[", f"[{BREAK}")
        return text


def _each_text(value: Any, key: Quote, text: Quote) -> Any:
    if isinstance(value, str):
        return text(value)
    if isinstance(value, list):
        return [_each_text(item, key, text) for item in budget.each(value)]
    if isinstance(value, dict):
        return {key(k): _each_text(item, key, text) for k, item in budget.each(value.items())}
    return value

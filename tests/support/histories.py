"""Histories of every shape, and each real template with its own way of writing tools."""

from dataclasses import replace
from functools import cache
from itertools import count
from unittest.mock import patch

from backends.base import Vocabulary
from backends.escaping import Escaper, unescape
from gateway.chat import prompt
from gateway.chat.conversation import Message, Reasoning, Text, ToolCall
from gateway.chat.formats.registry import choose_format
from tests.support import llama_source

TEMPLATES = cache(llama_source.templates)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
_ROLES = {"s": "system", "u": "user", "U": "user", "r": "tool", "R": "tool"}


def tools(parameters=PARAMETERS):
    function = {"name": "get", "description": "Finds the weather.", "parameters": parameters}
    return [{"type": "function", "function": function}]


def history(shape):
    """Messages, and the words in them in order. Each letter is a message:

    s, u, a: system, user, assistant. e, U: an empty assistant, an empty user. h: a thought alone.
    c, p: one call, two calls. P: two calls with no ids. x: a call that was cut short.
    t: text and a call. T: a thought, text and a call, from an assistant with a name.
    r: the result of the next call. R: a result with no id.

    The word of a second call starts with "Also", since the first call's result may go before it.
    """
    messages, words, waiting, numbers = [], [], [], count()

    def word(stem="Word"):
        words.append(f"{stem}{next(numbers):03}")
        return words[-1]

    for letter in shape:
        parts = [Reasoning("Hm.")] if letter in "hT" else []
        parts.append(Text("" if letter in "eUhcpPx" else word()))
        if letter in "cpPxtT":
            waiting = [f"id_{next(numbers)}" for _ in range(1 + (letter in "pP"))]
            for call_id, stem in zip(waiting, ("Word", "Also"), strict=False):
                arguments = f'{{"city": "{word(stem)}' + ("" if letter == "x" else '"}')
                parts.append(ToolCall(None if letter == "P" else call_id, "get", arguments))
        answered = waiting.pop(0) if letter in "rR" and waiting else "lost"
        name, call_id = "Ann" if letter == "T" else None, answered if letter == "r" else None
        messages.append(Message(_ROLES.get(letter, "assistant"), parts, name, call_id))
    return messages, words


def chat_format(source, *, native=True, tool_source=None):
    """With `native`, the template writes tools itself, even if their syntax is unknown to us."""

    def choose(*arguments):
        return replace(choose_format(*arguments), is_native=native)

    vocabulary = Vocabulary(1, 1, ["<s>", "</s>"], {"bos_token": "<s>", "eos_token": "</s>"})
    escaper = Escaper(vocabulary.control_tokens)
    with patch.object(prompt, "choose_format", choose):
        return prompt.ChatFormat(source, vocabulary, escaper, tool_source=tool_source)


def real(name, native=True):
    return _real(name, native)


@cache
def _real(name, native):
    return chat_format(TEMPLATES()[name], native=native)


def rendered(chat, shape, options=None, **fields):
    return unescape(chat.render(history(shape)[0], options or {}, **fields))

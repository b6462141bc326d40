"""Turns a request's messages into the text of a prompt."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateSyntaxError
from pydantic_core import from_json

from backends.base import Vocabulary
from backends.escaping import Escaper
from gateway.chat.template import compile_template
from gateway.errors import APIError, quoted
from schemas.chat import FunctionCall, Message, ToolCall

_ROLES = {"developer": "system", "function": "tool"}


class ChatFormat:
    """A model's template. One that is missing or broken fails chats, and leaves the rest."""

    def __init__(self, source: str | None, vocabulary: Vocabulary, escaper: Escaper) -> None:
        self.source = source
        self.problem = None if source else "has no chat template"
        self._vocabulary = vocabulary
        self._escaper = escaper
        try:
            self._template = compile_template(source or "")
        except TemplateSyntaxError as error:
            self.problem = f"has a broken chat template (line {error.lineno}: {error.message})"

    def render(
        self, messages: Sequence[Message], options: dict[str, Any], *, open_reply: bool = True
    ) -> str:
        if self.problem:
            advice = "Use /v1/completions, or set `chat_template` in its settings"
            raise APIError(f"This model {self.problem}. {advice}.", param="model")
        variables = self._vocabulary.named_tokens | {
            "messages": self._escape([_plain(message) for message in messages]),
            "tools": None,
            "add_generation_prompt": open_reply,
        }
        for name in options.keys() & variables.keys():
            raise APIError(
                f"`chat_template_kwargs` cannot set {quoted(name)}.", param="chat_template_kwargs"
            )
        try:
            text = self._template.render({"documents": None} | self._escape(options) | variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise APIError(
                f"The model's chat template refused the messages: {str(error)[:500]}",
                param="messages",
            ) from error
        opening = self._vocabulary.chat_opening
        return text if text.startswith(opening) else opening + text

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._escaper.escape(value)
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return value


def _plain(message: Message) -> dict[str, Any]:
    """The form that templates expect: string content, and no key that has no value."""
    plain = message.model_dump(
        include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True
    )
    older = [ToolCall(function=message.function_call)] if message.function_call else []
    if calls := message.tool_calls or older:
        plain["tool_calls"] = [
            call.model_dump(exclude_none=True) | {"function": _plain_function(call.function)}
            for call in calls
        ]
    return {"role": _ROLES.get(message.role, message.role), "content": message.text} | plain


def _plain_function(function: FunctionCall) -> dict[str, Any]:
    """Templates serialise the arguments themselves, so a string would be quoted twice."""
    arguments = function.arguments
    if isinstance(arguments, str):
        # A call that a token limit cut short is not JSON, and stays as it is.
        with suppress(ValueError):
            arguments = from_json(arguments or "{}")
    return {"name": function.name, "arguments": arguments}

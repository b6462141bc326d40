"""Turns a request's messages into the text of a prompt."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateSyntaxError

from backends.base import Vocabulary
from backends.escaping import Escaper
from gateway.chat import abilities, history
from gateway.chat.conversation import Message
from gateway.chat.formats import generic
from gateway.chat.formats.generic import Messages
from gateway.chat.formats.registry import choose_format
from gateway.chat.template import compile_template
from gateway.constraints.budget import OverBudgetError
from gateway.errors import GatewayError, quoted

Tools = list[dict[str, Any]]


class ChatFormat:
    """A model's template. One that is missing or broken fails chats, and leaves the rest."""

    def __init__(
        self,
        source: str | None,
        vocabulary: Vocabulary,
        escaper: Escaper,
        tool_format: str = "auto",
        describes_schemas: bool = True,
    ) -> None:
        self.source = source
        self.describes_schemas = describes_schemas
        self.problem = None if source else "has no chat template"
        self._vocabulary = vocabulary
        self._escaper = escaper
        try:
            self._template = compile_template(source or "")
        except TemplateSyntaxError as error:
            self.problem = f"has a broken chat template (line {error.lineno}: {error.message})"
        self._has_system_role = abilities.has_system_role(self._try)
        self.reply = choose_format(source or "", vocabulary, tool_format, self._try)

    def render(
        self,
        messages: Sequence[Message],
        options: dict[str, Any],
        *,
        tools: Tools | None = None,
        instruction: str | None = None,
        open_reply: bool = True,
    ) -> str:
        if self.problem:
            advice = "Use /v1/completions, or set `chat_template` in its settings"
            raise GatewayError(f"This model {self.problem}. {advice}.", param="model")
        arranged = self._arrange(messages, tools, instruction)
        variables = self._variables(arranged, tools if self.reply.is_native else None, open_reply)
        for name in options.keys() & variables.keys():
            raise GatewayError(
                f"`chat_template_kwargs` cannot set {quoted(name)}.", param="chat_template_kwargs"
            )
        try:
            text = self._template.render({"documents": None} | self._escape(options) | variables)
        except OverBudgetError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise GatewayError(
                f"The model's chat template refused the messages: {str(error)[:500]}",
                param="messages",
            ) from error
        opening = self._vocabulary.chat_opening
        return text if text.startswith(opening) else opening + text

    def _arrange(
        self, messages: Sequence[Message], tools: Tools | None, instruction: str | None
    ) -> Messages:
        arranged = [history.plain(message, self.reply.tool_format) for message in messages]
        instructions = [instruction] if instruction else []
        if not self.reply.is_native:
            arranged = generic.flatten(arranged)
            instructions[:0] = [generic.describe_tools(tools)] if tools else []
        elif self.reply.tool_format.between is None:
            arranged = history.one_call_a_turn(arranged)
        arranged = history.with_instructions(arranged, instructions)
        return arranged if self._has_system_role else history.without_system_role(arranged)

    def _variables(
        self, messages: Messages, tools: Tools | None, open_reply: bool
    ) -> dict[str, Any]:
        own = {"messages": self._escape(messages), "tools": self._escape(tools or None)}
        return {**self._vocabulary.named_tokens, **own, "add_generation_prompt": open_reply}

    def _try(self, messages: Messages, tools: Tools | None, /, **variables: Any) -> str:
        if self.problem:
            return ""
        try:
            return self._template.render(self._variables(messages, tools, True) | variables)
        except Exception:
            return ""

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._escaper.escape(value)
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return value

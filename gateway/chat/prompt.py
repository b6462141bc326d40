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
from gateway.chat.quoting import Quoter
from gateway.chat.template import compile_template
from gateway.constraints import budget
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
        try:
            self._template = compile_template(source or "")
        except TemplateSyntaxError as error:
            self.problem = f"has a broken chat template (line {error.lineno}: {error.message})"
        self._has_system_role = abilities.has_system_role(self._try)
        self.reply = choose_format(source or "", vocabulary, tool_format, self._try)
        self._quoter = Quoter(source or "", escaper, self.reply.thinking, self._try_arranged)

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
        quoter, form = self._quoter, self.reply.tool_format
        quoted_messages = [
            quoter.message(history.plain(message, form), has_tools=bool(tools))
            for message in budget.each(messages)
        ]
        tools = quoter.tools(tools)
        arranged = self._arrange(quoted_messages, tools, quoter.value(instruction))
        variables = self._variables(arranged, tools if self.reply.is_native else None, open_reply)
        for name in options.keys() & variables.keys():
            raise GatewayError(
                f"`chat_template_kwargs` cannot set {quoted(name)}.", param="chat_template_kwargs"
            )
        try:
            text = self._template.render({"documents": None} | quoter.value(options) | variables)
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
        self, arranged: Messages, tools: Tools | None, instruction: str | None
    ) -> Messages:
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
        own = {"messages": messages, "tools": tools or None}
        return {**self._vocabulary.named_tokens, **own, "add_generation_prompt": open_reply}

    def _try(self, messages: Messages, tools: Tools | None, /, **variables: Any) -> str:
        if self.problem:
            return ""
        try:
            return self._template.render(self._variables(messages, tools, True) | variables)
        except Exception:
            return ""

    def _try_arranged(self, messages: Messages, tools: Tools | None, /, **variables: Any) -> str:
        arranged = self._arrange(messages, tools, None)
        return self._try(arranged, tools if self.reply.is_native else None, **variables)

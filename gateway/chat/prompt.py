"""Turns a request's messages into the text of a prompt."""

from collections.abc import Sequence
from typing import Any

from backends.base import Vocabulary
from backends.escaping import Escaper
from gateway.chat.conversation import Message
from gateway.chat.formats.generic import Messages
from gateway.chat.formats.registry import choose_format
from gateway.chat.quoting import reserved
from gateway.chat.renderer import Renderer
from gateway.chat.signatures import Tools
from gateway.chat.template import ChatTemplate
from gateway.errors import GatewayError, quoted


class ChatFormat:
    """A model's template. One that is missing or broken fails chats, and leaves the rest."""

    def __init__(
        self,
        source: str | None,
        vocabulary: Vocabulary,
        escaper: Escaper,
        tool_format: str = "auto",
        describes_schemas: bool = True,
        tool_source: str | None = None,
    ) -> None:
        """`tool_source` is the template for requests with tools, if the model has a second one."""
        self.source = source or tool_source
        self.describes_schemas = describes_schemas
        self._vocabulary = vocabulary
        plain = ChatTemplate(self.source, vocabulary.named_tokens)
        second = ChatTemplate(tool_source, vocabulary.named_tokens) if tool_source else plain
        self.problem = plain.problem
        self._templates = {False: plain, True: plain if second.problem else second}
        self.reply = choose_format(self._templates[True].source, vocabulary, tool_format, self._try)
        tokens = reserved(vocabulary, plain.source + second.source)
        self._renderers = {
            has_tools: Renderer(template, self.reply, escaper, tokens, has_tools=has_tools)
            for has_tools, template in self._templates.items()
        }

    def render(
        self,
        messages: Sequence[Message],
        options: dict[str, Any],
        *,
        tools: Tools | None = None,
        instruction: str | None = None,
        open_reply: bool = True,
        continue_last: bool = False,
    ) -> str:
        """With `continue_last`, the prompt ends inside the last message, and opens no reply."""
        if self.problem:
            advice = "Use /v1/completions, or set `chat_template` in its settings"
            raise GatewayError(f"This model {self.problem}. {advice}.", param="model")
        own = {"add_generation_prompt": open_reply and not continue_last}
        for name in options.keys() & {"messages", "tools", *own, *self._vocabulary.named_tokens}:
            raise GatewayError(
                f"`chat_template_kwargs` cannot set {quoted(name)}.", param="chat_template_kwargs"
            )
        if continue_last and (not messages or messages[-1].calls):
            message = "The last message can be continued only if it has text and no tool calls."
            raise GatewayError(message, param="messages")
        text = self._renderers[bool(tools)].render(
            messages, tools, instruction, options | own, continue_last=continue_last
        )
        opening = self._vocabulary.chat_opening
        return text if text.startswith(opening) else opening + text

    def _try(self, messages: Messages, tools: Tools | None, /, **variables: Any) -> str:
        return self._templates[bool(tools)].attempt(messages, tools, **variables)

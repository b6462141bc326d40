"""Gets a whole history through one chat template, whatever that template takes."""

import re
import secrets
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from backends.escaping import Escaper
from gateway.chat import history
from gateway.chat.abilities import find_abilities
from gateway.chat.conversation import Message
from gateway.chat.dialect import find_dialect
from gateway.chat.formats import generic
from gateway.chat.formats.generic import Messages
from gateway.chat.formats.registry import ReplyFormat
from gateway.chat.image_marks import ImagePlacer
from gateway.chat.probes import sample_tools
from gateway.chat.quoting import Quoter
from gateway.chat.roles import arrange_roles, merge_repeats, with_instructions
from gateway.chat.signatures import Tools, forms_of
from gateway.chat.steps import arrange_steps
from gateway.chat.template import ChatTemplate
from gateway.constraints import budget
from gateway.errors import GatewayError

# Marks places in a prompt while it is made. No caller sees it, so none can write it.
_MARK = secrets.token_hex(8)


class Renderer:
    """Templates behave differently with tools and without, so there is one of these for each."""

    def __init__(
        self,
        template: ChatTemplate,
        reply: ReplyFormat,
        escaper: Escaper,
        reserved: Collection[str],
        *,
        has_tools: bool,
    ) -> None:
        self._template, self._reply, self._has_tools = template, reply, has_tools
        self._tags = reply.thinking.opener, reply.thinking.closer
        tools = sample_tools() if has_tools and reply.is_native else None
        trial = partial(template.attempt, tools=tools)
        self._dialect = dialect = find_dialect(trial)
        self._can = find_abilities(
            lambda messages, **variables: trial(dialect.translate(messages), **variables),
            uses_own_tools=reply.is_native,
        )
        self._images = ImagePlacer(trial, reserved)
        self._quoter = Quoter(template.source, escaper, self._tags, self._attempt)

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools | None,
        instruction: str | None,
        variables: dict[str, Any],
        *,
        continue_last: bool,
    ) -> str:
        quoter = self._quoter
        plain = history.plain(messages, self._reply.tool_format.history_id)
        if self._dialect.thought_key:
            done = len(plain) - continue_last
            plain[:done] = [history.with_thought_apart(each, *self._tags) for each in plain[:done]]
        quoted = [quoter.message(each, has_tools=self._has_tools) for each in budget.each(plain)]
        if continue_last:
            quoted[-1]["content"] += f"{_MARK}end "
        text = self._write(
            quoted, quoter.tools(tools), quoter.value(instruction), quoter.value(variables)
        )
        return _left_open(text) if continue_last else text

    def _write(
        self,
        messages: Messages,
        tools: Tools | None,
        instruction: str | None,
        variables: dict[str, Any],
    ) -> str:
        can, spell = self._can, self._reply.tool_format.spell
        instructions = [instruction] if instruction else []
        if tools and not can.lists_tools:
            frames = not (can.calls or can.stray_results)
            instructions.insert(0, generic.describe_tools(tools, spell, frames_results=frames))
        messages = with_instructions(messages, instructions)
        messages = arrange_steps(merge_repeats(messages, can), can, spell)
        messages = arrange_roles(messages, can, open_reply=variables["add_generation_prompt"])
        messages, texts = _with_marked_calls(messages)
        translated, marks = self._images.as_parts(messages, self._dialect.translate(messages))
        forms = forms_of(tools) if tools and can.lists_tools else [None]
        prompt = self._images.with_marks(self._template.render(translated, forms, variables), marks)
        return _with_texts(prompt, texts, can.call_opening)

    def _attempt(self, messages: Messages, tools: Tools | None, /, **variables: Any) -> str:
        try:
            variables = {"add_generation_prompt": True} | variables
            return self._write(messages, tools if self._has_tools else None, None, variables)
        except GatewayError:
            return ""


def _with_marked_calls(messages: Messages) -> tuple[Messages, dict[str, str]]:
    """Where a template drops a turn's text, the first call's name says where to put it back."""
    marked, texts = list(messages), {}
    for at, message in enumerate(budget.each(messages)):
        if "text_before_calls" in message:
            first, *others = message["tool_calls"]
            function = first["function"] | {"name": f"{_MARK}{at}_{first['function']['name']}"}
            texts[str(at)] = message["content"]
            marked[at] = message | {
                "content": "",
                "tool_calls": [first | {"function": function}, *others],
            }
    return marked, texts


def _with_texts(prompt: str, texts: dict[str, str], opening: str) -> str:
    if not texts:
        return prompt
    gap = "\n" if "\n" in opening else ""

    def restore(found: re.Match[str]) -> str:
        text = texts.pop(found[2], "")
        return (text and text + gap) + found[1]

    return re.sub(rf"({re.escape(opening)}|){_MARK}(\d+)_", restore, prompt)


def _left_open(prompt: str) -> str:
    """A template that trims a message would have trimmed what stands before the mark."""
    before, mark, after = prompt.partition(f"{_MARK}end")
    if not mark:
        message = "The model's chat template does not write the last message, so it cannot go on."
        raise GatewayError(message, param="messages")
    return before if after.startswith(" ") else before.rstrip()

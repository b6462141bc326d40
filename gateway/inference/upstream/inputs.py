"""Holds an upstream's calls of custom tools to their grammars.

Few servers take a custom tool, so an upstream is offered a function. Its sampling is beyond our
reach, so each input is checked once it is whole.
"""

from collections.abc import AsyncIterator
from functools import partial

from gateway.chat.conversation import Tool
from gateway.chat.custom_tools import whole_input
from gateway.chat.events import ArgumentsDelta, CallStart, Event, Finish, Usage
from gateway.constraints.builder import GrammarBuilder
from gateway.constraints.input_rules import InputRules
from gateway.errors import quoted
from gateway.inference.attempt import Attempt
from gateway.models.upstream_errors import broken

Grammars = dict[str, InputRules]


async def read_grammars(attempt: Attempt, tools: list[Tool]) -> Grammars:
    def read() -> Grammars:
        builder = GrammarBuilder()
        return {
            tool.name: InputRules(tool.grammar, tool.param or "tools", builder)
            for tool in tools
            if tool.grammar
        }

    return await attempt.prepare(read, is_simple=not any(tool.grammar for tool in tools))


async def with_inputs_checked(
    attempt: Attempt, name: str, grammars: Grammars, steps: AsyncIterator[list[Event]]
) -> AsyncIterator[list[Event]]:
    """The reply fails before any event that would show such a call to be whole."""
    calls: dict[int, tuple[str, list[str]]] = {}
    async for step in steps:
        for event in step:
            if isinstance(event, ArgumentsDelta) and event.choice in calls:
                calls[event.choice][1].append(event.text)
            elif not isinstance(event, Usage) and event.choice in calls:
                tool, pieces = calls.pop(event.choice)
                was_cut = isinstance(event, Finish) and event.reason in ("length", "content_filter")
                if not (was_cut or await attempt.encode(partial(_fits, grammars[tool], pieces))):
                    raise broken(name, f"called {quoted(tool)} with text that breaks its grammar")
            if isinstance(event, CallStart) and event.name in grammars:
                calls[event.choice] = event.name, []
        yield step


def _fits(rules: InputRules, arguments: list[str]) -> bool:
    return rules.matches(whole_input("".join(arguments)))

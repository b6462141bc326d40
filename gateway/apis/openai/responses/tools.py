"""A response's tools as a model knows them: one flat list of functions."""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from gateway.apis.openai.chat.decode import decode_tool
from gateway.chat.conversation import Tool, ToolCall, ToolChoice
from gateway.chat.custom_tools import custom_call, custom_tool
from gateway.chat.events import CallStart
from gateway.chat.tool_use import declare
from gateway.constraints import budget
from gateway.constraints.input_grammar import InputGrammar
from gateway.errors import GatewayError, quoted
from schemas.openai.response_items import (
    Call,
    CallItem,
    CustomCallItem,
    Item,
    SearchCallItem,
    SearchOutputItem,
    ToolsItem,
)
from schemas.openai.response_tools import (
    AnyTool,
    ChosenTool,
    CustomTool,
    FunctionTool,
    HostedTool,
    Namespace,
    SearchTool,
)
from schemas.openai.responses import ResponseRequest
from schemas.openai.tools import MAX_TOOLS

_SEARCH = "tool_search"
# The namespace of tools that have none.
_USUAL = "functions"
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


class _Offer(NamedTuple):
    tool: Tool
    given: FunctionTool | CustomTool | SearchTool
    namespace: str | None

    @property
    def name(self) -> str:
        return _SEARCH if isinstance(self.given, SearchTool) else self.given.name


class Toolset:
    def __init__(self, tools: list[AnyTool], items: list[Item]) -> None:
        added = [tool for item in items if isinstance(item, ToolsItem) for tool in item.tools]
        found = [t for item in items if isinstance(item, SearchOutputItem) for t in item.tools]
        self.omitted = sorted({t.type for t in [*tools, *added] if isinstance(t, HostedTool)})
        can_search = any(isinstance(tool, SearchTool) for tool in [*tools, *added])
        self._offers: dict[str, _Offer] = {}
        for offer in _offers(tools, "tools"):
            if self._offers.setdefault(name := offer.tool.name, offer) is not offer:
                raise GatewayError(f"`tools` has two named {quoted(name)}.", param="tools")
        self._offers |= {offer.tool.name: offer for offer in _offers(added)}
        if can_search:
            self._defer(found)
        else:
            self._offers |= {offer.tool.name: offer for offer in _offers(found)}
        if len(self._offers) > MAX_TOOLS:
            message = f"There are {len(self._offers)} tools, with those in namespaces and searches."
            raise GatewayError(f"{message} The most is {MAX_TOOLS}.", param="tools")
        self.tools = [offer.tool for offer in self._offers.values()]

    def choice(self, body: ResponseRequest) -> ToolChoice:
        choice, parallel = body.tool_choice, body.parallel_tool_calls
        if choice == "required" and self.omitted and not self.tools:
            message = f"`tool_choice` requires a call, and {quoted(self.omitted[0])} cannot be"
            raise GatewayError(
                f"{message} called: this server hosts no tools.", param="tool_choice"
            )
        if isinstance(choice, str):
            return ToolChoice(choice, None, parallel)
        if choice.type != "allowed_tools":
            names = self._names(choice)
            return ToolChoice("named" if len(names) == 1 else "required", names, parallel)
        names = [
            name for each in budget.each(choice.tools or [choice]) for name in self._names(each)
        ]
        return ToolChoice(choice.mode or "auto", names, parallel)

    def call_item(self, call: CallStart, new_id: Callable[[str], str]) -> Call:
        """An upstream may call a tool that was never offered."""
        if not (offer := self._offers.get(call.name)):
            return CallItem(id=new_id("fc"), call_id=call.id, name=call.name)
        if isinstance(offer.given, SearchTool):
            return SearchCallItem(id=new_id("tsc"), call_id=call.id)
        kind, prefix = (CustomCallItem, "ctc") if offer.tool.is_custom else (CallItem, "fc")
        return kind(id=new_id(prefix), call_id=call.id, name=offer.name, namespace=offer.namespace)

    def _defer(self, found: list[AnyTool]) -> None:
        """A tool that a search found is described in the search's result, and only there.

        The list at the start of the prompt then stays as it was, and so stays in the cache.
        """
        offers = self._offers
        self._offers = {n: o for n, o in offers.items() if not getattr(o.given, "defer_loading", 0)}
        for offer in _offers(found):
            unlisted = offer._replace(tool=replace(offer.tool, is_listed=False))
            if (known := self._offers.get(offer.tool.name)) is None or not known.tool.is_listed:
                self._offers[offer.tool.name] = unlisted

    def _names(self, chosen: ChosenTool) -> list[str]:
        """The core refuses a name that is not among the tools."""
        if not (name := _SEARCH if chosen.type == "tool_search" else chosen.name):
            raise GatewayError("`tool_choice` must name its tools.", param="tool_choice")
        offers = self._offers.items()
        if chosen.type == "namespace":
            return [flat for flat, offer in offers if offer.namespace == name] or [name]
        if (flat := flat_name(chosen.namespace, name)) in self._offers or chosen.namespace:
            return [flat]
        return [flat for flat, offer in offers if offer.name == name] or [name]


def flat_name(namespace: str | None, name: str) -> str:
    """With no dot, which many upstreams refuse in a name."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and namespace != _USUAL else name


def decode_call(item: Call) -> ToolCall:
    if isinstance(item, SearchCallItem):
        return ToolCall(item.call_id, _SEARCH, json.dumps(item.arguments))
    name = flat_name(item.namespace, item.name)
    if isinstance(item, CustomCallItem):
        return custom_call(item.call_id, name, item.input)
    return ToolCall(item.call_id, name, item.arguments)


def describe(found: list[AnyTool]) -> str:
    """The result of a search."""
    lines = [json.dumps(declare(o.tool)["function"], ensure_ascii=False) for o in _offers(found)]
    return "\n".join(["You can now call these tools too:", *lines]) if lines else "No tools found."


def _offers(tools: list[AnyTool], field: str = "") -> Iterator[_Offer]:
    """`field` is the list's name in the request, unless it came in an item."""
    for at, given in enumerate(budget.each(tools)):
        param = f"{field}[{at}]" if field else "input"
        if isinstance(given, Namespace):
            yield from _members(given, f"{param}.tools" if field else "")
        elif not isinstance(given, HostedTool):
            yield _Offer(replace(_tool(given), param=param), given, None)


def _members(namespace: Namespace, field: str) -> Iterator[_Offer]:
    """The namespace's own description is given once, after that of its first tool."""
    about = namespace.description
    about = about and f"About all the tools named {flat_name(namespace.name, '*')}: {about}"
    for tool, given, _ in _offers(list(namespace.tools), field):
        description = "\n\n".join(filter(None, [tool.description, about]))
        name, about = flat_name(namespace.name, tool.name), ""
        yield _Offer(replace(tool, name=name, description=description), given, namespace.name)


def _tool(given: FunctionTool | CustomTool | SearchTool) -> Tool:
    if isinstance(given, FunctionTool):
        return decode_tool(given)
    if isinstance(given, SearchTool):
        description = given.description or "Finds further tools, which you can then call."
        return Tool(_SEARCH, description, given.parameters or _QUERY)
    form, grammar = given.format, None
    if form and form.type == "grammar" and form.syntax:
        grammar = InputGrammar(form.syntax, form.definition or "")
    return custom_tool(given.name, given.description, grammar)

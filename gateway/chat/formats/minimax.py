"""MiniMax M2 has a tag for each parameter. In M3, lists and objects are tags all the way down."""

import re
from typing import Any

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.pieces import KEY, NAME, SPACE, Call
from gateway.chat.syntax.signature import Branch, Signature, members
from gateway.chat.syntax.tagged import Tagged
from gateway.constraints.references import Schema

_PARAMETERS = Tagged(('\n<parameter name="', KEY, '">'), "</parameter>")

MINIMAX_M2 = ToolFormat(
    name="minimax_m2",
    opener="<minimax:tool_call>\n",
    call=('<invoke name="', Call(NAME, '">', _PARAMETERS), "\n</invoke>"),
    closer="\n</minimax:tool_call>",
)

_MARK = "]<]minimax[>["
_ELEMENT = re.compile(rf"{re.escape(_MARK)}<(/?)([^<>\n]+)>")
_MOST_DEPTH = 32


class _Elements(Tagged):
    def spell_value(self, value: Any) -> str:
        if isinstance(value, list):
            return "".join(self.spell({"item": item}) for item in value)
        return self.spell(value) if isinstance(value, dict) else super().spell_value(value)

    def is_text(self, branch: Branch, tool: Signature) -> bool:
        """A strict tool's lists and objects are written as JSON, which can be enforced."""
        is_nested = branch["type"] in ("array", "object") and not tool.strict
        return is_nested or super().is_text(branch, tool)

    def decode(self, text: str, schema: Schema, tool: Signature, depth: int = 0) -> Any:
        branches = {branch["type"]: branch for branch in tool.branches(schema or True)}
        children = _children(text) if depth < _MOST_DEPTH else []
        if not children and (text.strip() or "string" in branches):
            return super().decode(text, schema or True, tool)
        if "array" in branches and all(key == "item" for key, _ in children):
            items = branches["array"].get("items", True)
            return [self.decode(each, items, tool, depth + 1) for _, each in children]
        listed, other = members(branches.get("object", {}))
        return {k: self.decode(v, listed.get(k, other), tool, depth + 1) for k, v in children}


def _children(text: str) -> list[tuple[str, str]]:
    """The name and the inside of each outermost element."""
    children, depth, start = [], 0, 0
    for tag in _ELEMENT.finditer(text):
        start = start if depth else tag.end()
        depth += -1 if tag[1] else 1
        if tag[1] and not depth:
            children.append((tag[2], text[start : tag.start()]))
    return children


_ELEMENTS = _Elements((SPACE, f"{_MARK}<", KEY, ">"), f"{_MARK}</{{key}}>")

MINIMAX_M3 = ToolFormat(
    name="minimax_m3",
    opener=f"{_MARK}<tool_call>\n",
    call=(f'{_MARK}<invoke name="', Call(NAME, '">', _ELEMENTS), SPACE, f"{_MARK}</invoke>"),
    closer=f"\n{_MARK}</tool_call>",
)

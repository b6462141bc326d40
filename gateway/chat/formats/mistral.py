"""Mistral's two forms: a JSON list after [TOOL_CALLS], or from Small 3.2 on, name[ARGS]{...}."""

import hashlib
import re
from typing import Any

from gateway.chat.formats.base import ToolFormat
from gateway.constraints.builder import literal

_MARKERS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
# Templates put a call's id in the history, where the model need not write one.
_ID = re.compile(r'\[CALL_ID\]\w{9}|, "id": "\w{9}"')


class _Mistral(ToolFormat):
    def is_written_by(self, rendered: str, call: tuple[str, dict[str, Any]]) -> bool:
        return super().is_written_by(_ID.sub("", rendered), call)

    def history_id(self, call_id: str) -> str:
        """The templates insist on nine letters and digits."""
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def head_rule(self, name: str) -> str:
        if self.first:
            return super().head_rule(name)
        with_id = f'{literal(name + "[CALL_ID]")} /[a-zA-Z0-9]{{9}}/ "[ARGS]"'
        return f"({super().head_rule(name)} | {with_id})"

    def name_in(self, head: str) -> str:
        return _ID.sub("", head)


MISTRAL = _Mistral(
    opener="[TOOL_CALLS]",
    first='[{"name": "',
    middle='", "arguments": ',
    tail="}",
    between=', {"name": "',
    end="]",
    markers=_MARKERS,
)
MISTRAL_ARGS = _Mistral(
    opener="[TOOL_CALLS]", first="", middle="[ARGS]", between="[TOOL_CALLS]", markers=_MARKERS
)

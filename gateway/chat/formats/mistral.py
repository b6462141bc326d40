"""Mistral's two forms: a JSON list after [TOOL_CALLS], or from Small 3.2 on, name[ARGS]{...}."""

import hashlib

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.json_calls import COMMA, JSON, json_object, member
from gateway.chat.syntax.pieces import CALL_ID, NAME, SPACE, Call, Either, maybe


def _history_id(call_id: str) -> str:
    """The templates insist on nine letters and digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


_NAME, _ARGUMENTS = member("name", '"', NAME, '"'), member("arguments", JSON)
_MEMBERS = Either((_NAME, COMMA, _ARGUMENTS), (_ARGUMENTS, COMMA, _NAME))

MISTRAL = ToolFormat(
    name="mistral",
    opener=("[TOOL_CALLS]", SPACE, "[", SPACE),
    call=Call(json_object(_MEMBERS, maybe(COMMA, member("id", '"', CALL_ID, '"')))),
    between=COMMA,
    closer=(SPACE, "]"),
    history_id=_history_id,
)

MISTRAL_ARGS = ToolFormat(
    name="mistral_args",
    call=("[TOOL_CALLS]", Call(NAME, maybe("[CALL_ID]", CALL_ID), "[ARGS]", SPACE, JSON)),
    between=SPACE,
    history_id=_history_id,
)

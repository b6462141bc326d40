"""Apriel: a JSON list between tags, and thinking that plain words open and close."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.json_calls import COMMA, JSON, json_object, member
from gateway.chat.syntax.pieces import CALL_ID, NAME, SPACE, Call, maybe
from gateway.chat.thinking import Thinking

APRIEL = ToolFormat(
    name="apriel",
    opener=("<tool_calls>", SPACE, "[", SPACE),
    call=Call(
        json_object(
            (member("name", '"', NAME, '"'), COMMA, member("arguments", JSON)),
            maybe(COMMA, member("id", '"', CALL_ID, '"')),
        )
    ),
    between=COMMA,
    closer=(SPACE, "]", SPACE, "</tool_calls>"),
    thinking=Thinking("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", "\n"),
    ending="[END FINAL RESPONSE]",
)

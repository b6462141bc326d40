"""Command R7B, Command A and Cohere's later models: a token opens and closes each section."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.json_calls import COMMA, JSON, json_object, member
from gateway.chat.syntax.pieces import NAME, NUMBER, SPACE, Call, Either
from gateway.chat.thinking import Thinking

COHERE = ToolFormat(
    name="cohere",
    opener=("<|START_ACTION|>", SPACE, "[\n    "),
    call=Call(
        json_object(
            (member("tool_call_id", '"', NUMBER, '"'), COMMA),
            (member("tool_name", '"', NAME, '"'), COMMA),
            member("parameters", JSON),
        )
    ),
    between=(SPACE, ",\n    "),
    closer=("\n]", SPACE, "<|END_ACTION|>"),
    text_follows=False,
    thinking=Thinking("<|START_THINKING|>", "<|END_THINKING|>", ""),
    text_opener=Either((), "<|START_RESPONSE|>", "<|START_TEXT|>"),
    ending=Either("<|END_RESPONSE|>", "<|END_TEXT|>"),
)

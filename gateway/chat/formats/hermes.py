"""JSON between <tool_call> tags: Hermes, Qwen 2.5 and 3, Granite 4, SmolLM3."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.json_calls import json_call
from gateway.chat.syntax.pieces import Call

HERMES = ToolFormat(
    name="hermes",
    call=("<tool_call>\n", Call(json_call()), "\n</tool_call>"),
    signs=("<tool_call>", "arguments"),
)

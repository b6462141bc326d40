"""JSON between <tool_call> tags: Hermes, Qwen 2.5 and 3, Granite 4."""

from gateway.chat.formats.base import ToolFormat

HERMES = ToolFormat(
    opener="<tool_call>",
    first='\n{"name": "',
    middle='", "arguments": ',
    tail="}\n</tool_call>",
    between='\n<tool_call>\n{"name": "',
    markers=("<tool_call>", "</tool_call>"),
)

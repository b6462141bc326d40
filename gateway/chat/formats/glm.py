"""A name, then tags for each key and value: GLM 4.5 and later, Ling, Laguna."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.pieces import KEY, NAME, Call
from gateway.chat.syntax.tagged import Tagged

_ARGUMENTS = Tagged(("\n<arg_key>", KEY, "</arg_key>\n<arg_value>"), "</arg_value>")

GLM = ToolFormat(name="glm", call=("<tool_call>", Call(NAME, _ARGUMENTS), "\n</tool_call>"))

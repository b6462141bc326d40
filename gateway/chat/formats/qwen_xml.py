"""A tag for each parameter: Qwen3-Coder, Qwen 3.5 and later, Nemotron 3, Step 3.5, LFM3."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.pieces import KEY, NAME, Call, Either
from gateway.chat.syntax.tagged import Tagged

_PARAMETERS = Tagged(("\n<parameter=", KEY, ">"), "</parameter>", wrapper=("\n", "\n"))

QWEN_XML = ToolFormat(
    name="qwen_xml",
    call=(
        # Qwen3-Coder often leaves this out after text.
        Either("<tool_call>\n", ()),
        "<function=",
        Call(NAME, ">", _PARAMETERS),
        "\n</function>\n</tool_call>",
    ),
    interrupter="<tool_call>",
)

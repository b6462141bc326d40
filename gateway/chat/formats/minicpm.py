"""MiniCPM 5: XML, with awkward strings in CDATA."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.pieces import KEY, NAME, SPACE, Call
from gateway.chat.syntax.tagged import Tagged

_PARAMETERS = Tagged(
    (SPACE, '<param name="', KEY, '">'), "</param>", wrapper=("<![CDATA[", "]]>"), python=True
)

MINICPM5 = ToolFormat(
    name="minicpm5", call=('<function name="', Call(NAME, '">', _PARAMETERS), SPACE, "</function>")
)

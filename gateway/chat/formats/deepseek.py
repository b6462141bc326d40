"""DeepSeek: JSON between tokens up to V3.1, and from V3.2 on the tags that it calls DSML."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.json_calls import JSON, NO_ARGUMENTS
from gateway.chat.syntax.pieces import KEY, NAME, SPACE, TYPE, Call, Either, Pattern
from gateway.chat.syntax.tagged import Tagged

_BAR = "\N{FULLWIDTH VERTICAL LINE}"


def _token(words: str) -> str:
    return f"<{_BAR}{words}{_BAR}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


def _between_tokens(name: str, *call: Pattern, sign: str) -> ToolFormat:
    return ToolFormat(
        name=name,
        opener=(_token("tool calls begin"), SPACE),
        call=(_token("tool call begin"), Call(call), SPACE, _token("tool call end")),
        between=SPACE,
        closer=(SPACE, _token("tool calls end")),
        signs=(_token("tool call begin"), sign),
    )


def _dsml(name: str, section: str, gap: str = "") -> ToolFormat:
    prefix = f"{_BAR}DSML{_BAR}{gap}"
    parameters = Tagged(
        (f'\n<{prefix}parameter name="', KEY, '" string="', TYPE, '">'),
        f"</{prefix}parameter>",
        types={"string": "true"}
        | dict.fromkeys(("integer", "number", "boolean", "null", "array", "object"), "false"),
    )
    body = Either(('">', parameters, f"\n</{prefix}invoke>"), ('"/>', NO_ARGUMENTS))
    return ToolFormat(
        name=name,
        opener=f"<{prefix}{section}>\n",
        call=(f'<{prefix}invoke name="', Call(NAME, body)),
        closer=f"\n</{prefix}{section}>",
    )


_SEPARATOR = _token("tool sep")

DEEPSEEK_V3 = _between_tokens(
    "deepseek_v3", f"function{_SEPARATOR}", NAME, "\n```json\n", JSON, "\n```", sign="```json"
)
DEEPSEEK_V31 = _between_tokens("deepseek_v31", NAME, _SEPARATOR, SPACE, JSON, sign=_SEPARATOR)
DEEPSEEK_V32 = _dsml("deepseek_v32", "function_calls")
DEEPSEEK_V4 = _dsml("deepseek_v4", "tool_calls")
DEEPSEEK_V41 = _dsml("deepseek_v41", "calls", " ")

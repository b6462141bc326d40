"""Solar Open: messages with a token for their kind. Calls end with <|calls|>, as the reply does."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.json_calls import JSON
from gateway.chat.syntax.pieces import CALL_ID, NAME, SPACE, Call
from gateway.chat.thinking import Thinking

SOLAR = ToolFormat(
    name="solar",
    opener="<|tool_calls|>",
    call=(
        ("<|tool_call:begin|>", CALL_ID, "<|tool_call:name|>"),
        (Call(NAME, "<|tool_call:args|>", JSON), "<|tool_call:end|>"),
    ),
    between=SPACE,
    text_follows=False,
    thinking=Thinking("<|think|>", "<|end|>", "<|begin|>assistant<|content|>"),
    text_opener="<|content|>",
    text_closer="<|end|>",
    separator="<|begin|>assistant",
)

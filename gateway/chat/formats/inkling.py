"""Inkling: a reply is a list of blocks, each with a token that says what it holds."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.json_calls import json_call
from gateway.chat.syntax.pieces import NAME, Call, Either
from gateway.chat.thinking import Thinking

INKLING = ToolFormat(
    name="inkling",
    call=Call(Either(NAME, ()), "<|content_invoke_tool_json|>", json_call(arguments="args")),
    between="<|end_message|><|message_model|>",
    closer="<|end_message|>",
    thinking=Thinking(
        "<|content_thinking|>", "<|end_message|>", "<|message_model|><|content_text|>"
    ),
    text_opener="<|content_text|>",
    text_closer="<|end_message|>",
    separator="<|message_model|>",
    signs=("<|message_model|>", "<|content_text|>"),
)

"""gpt-oss: messages on channels. A call ends with <|call|>, which ends the reply too."""

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.json_calls import JSON
from gateway.chat.syntax.pieces import (
    MAY_END,
    NAME,
    SPACE,
    Call,
    Either,
    Run,
    Stop,
    Tolerated,
    maybe,
)
from gateway.chat.thinking import Thinking

_RECIPIENT = (" to=functions.", NAME)
_CHANNEL = ("<|channel|>", Either("commentary", "analysis"))
_KIND = maybe(SPACE, maybe("<|constrain|>", SPACE), Either("json", "code"))
_MESSAGE = (SPACE, "<|message|>")

_WORDS = Run("[^<]", 0, 80)
_ANY_HEADER = (_WORDS, maybe("<|channel|>", _WORDS), maybe("<|constrain|>", _WORDS), "<|message|>")

HARMONY = ToolFormat(
    name="harmony",
    call=Call(
        Either((_CHANNEL, _RECIPIENT), (_RECIPIENT, _CHANNEL)),
        Either(" <|constrain|>json", _KIND),
        _MESSAGE,
        JSON,
    ),
    between=None,
    closer=(MAY_END, Either("<|end|>", Tolerated("<|call|>"))),
    thinking=Thinking(
        "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant<|channel|>final<|message|>"
    ),
    text_opener=("<|channel|>", Either("final", "commentary"), _KIND, "<|message|>"),
    text_closer="<|end|>",
    separator="<|start|>assistant",
    signs=("<|channel|>", "<|start|>assistant"),
    # The model was trained with a browser and Python, and may call them unasked.
    other_section=(
        Either(
            (maybe("<|channel|>", _WORDS), " to=", _ANY_HEADER, Stop.IGNORED),
            ("<|channel|>", _ANY_HEADER, Stop.STRAY),
        ),
        "<|end|>",
    ),
)

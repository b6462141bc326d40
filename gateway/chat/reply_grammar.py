"""The grammar of a whole chat reply, made from the same pattern that `reader.py` follows."""

from gateway.chat.reader import ReplyShape
from gateway.chat.syntax.grammar import ReplyGrammar
from gateway.chat.syntax.lark import LarkWriter
from gateway.chat.syntax.pieces import Either, Pattern
from gateway.constraints.builder import GrammarBuilder


def reply_rule(shape: ReplyShape, answer: str | None, builder: GrammarBuilder) -> str:
    form, layout = shape.tool_format, shape.layout
    # A model that may not call must not write a call as text either.
    never: Pattern = ()
    if not (shape.tools or form.separator):
        never = Either(layout.calls(), layout.calls(form.bare_call))
    grammar = ReplyGrammar(LarkWriter(builder), list(shape.tools.values()), answer, never)
    return grammar.rule(layout.pattern())

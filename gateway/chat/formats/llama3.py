"""Llama 3.1 to 3.3: the whole reply is one JSON object, perhaps after <|python_tag|>."""

from gateway.chat.formats.base import ToolFormat, Tools
from gateway.constraints.builder import GrammarBuilder, literal


class _Llama3(ToolFormat):
    def rule(self, tools: Tools, parallel: bool, builder: GrammarBuilder) -> str:
        # In JSON's own lexemes: the lexer never goes back, so one long literal would rule out
        # an answer under a schema, which opens with the same brace.
        def lexemes(*texts: str) -> str:
            return " ".join(map(literal, texts))

        calls = [
            lexemes(f'"{name}"', ", ", '"parameters"', ": ") + " " + builder.json(tool.parameters)
            for name, tool in tools.items()
        ]
        head = lexemes("{", '"name"', ": ")
        return f'{head} {builder.rule(" | ".join(calls))} "}}"'


LLAMA3 = _Llama3(
    opener="",
    first='{"name": "',
    middle='", "parameters": ',
    tail="}",
    between=None,
    markers=("<|python_tag|>",),
    follows_text=False,
)

"""Writes a custom tool's grammar again, for text that stands inside a call.

There the text is a JSON string, in which some characters have escapes, or it runs up to a closing
tag. llguidance's lexer never goes back, so a lexeme that could take in an escape or the start of
the tag would keep out whatever should follow it. A grammar is therefore made into a single lexeme
unless its rules contain themselves.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from gateway.constraints import budget
from gateway.constraints.builder import GrammarBuilder, literal
from gateway.constraints.input_grammar import InputGrammar, read_tree
from gateway.constraints.patterns import Characters, Choice, Lexeme, Name, Node, Repeat, Series
from gateway.constraints.references import SchemaError
from gateway.errors import GatewayError

_HAVE_ESCAPES = ['"', "\\", *map(chr, range(32))]
_PLAIN = r'[^"\\\x00-\x1F]'
_QUOTE, _NOTHING = literal('"'), '""'
_START = Name("start")


class InputRules:
    def __init__(self, grammar: InputGrammar, param: str, builder: GrammarBuilder) -> None:
        self._builder, self._param = builder, param
        self._terminals: dict[tuple[Node, bool], str] = {}
        self._rules: dict[Node, str] = {}
        self._splits: dict[Node, str] = {}
        self._escapes: dict[Characters, list[str]] = {}
        self._have_escapes: dict[tuple[Node, bool], bool] = {}
        with self._refusing():
            source = json.dumps({"grammars": [{"lark_grammar": grammar.lark}]})
            if error := builder.trials.error_in(source):
                raise SchemaError(error.replace("<non-verbose/>", "").strip())
            tree = read_tree(grammar.lark)
            self._definitions = tree.definitions
            self._gap = Repeat(Choice(tree.ignored), 0, None) if tree.ignored else ""
            self.is_recursive = self._recurs(_START, set(), set())

    @cached_property
    def bare(self) -> str:
        """A terminal for the text as it is. Only a grammar that is not recursive has one."""
        with self._refusing():
            return self._terminal(_START, escaped=False)

    @cached_property
    def quoted(self) -> str:
        """An expression for the text as a JSON string."""
        with self._refusing():
            if self.is_recursive:
                return self._builder.rule(f"{_QUOTE} {self._rule(_START)} {_QUOTE}")
            return self._builder.terminal(f"{_QUOTE} {self._terminal(_START)} {_QUOTE}")

    def matches(self, text: str) -> bool:
        with self._refusing():
            source = self._builder.build(self.quoted, self._param).source
            return bool(self._builder.trials.matching(source, [f'"{_escape(text)}"']))

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (SchemaError, RecursionError) as error:
            reason = error if isinstance(error, SchemaError) else "its rules nest too deeply"
            message = f"`{self._param}` has a grammar that cannot be enforced: {reason}."
            raise GatewayError(message, param=self._param, code="invalid_grammar") from None

    def _parts(self, node: Node) -> list[Node]:
        budget.check()
        match node:
            case Name():
                return [self._definitions[node.name]]
            case Series() | Choice():
                return node.parts
            case Repeat():
                return [node.part]
            case Lexeme():
                return [node.part, self._gap]
        return []

    def _recurs(self, node: Node, entered: set[Node], left: set[Node]) -> bool:
        if node in entered:
            return node not in left
        entered.add(node)
        recurs = any(self._recurs(part, entered, left) for part in self._parts(node))
        left.add(node)
        return recurs

    def _terminal(self, node: Node, *, escaped: bool = True) -> str:
        if isinstance(node, str):
            return literal(_escape(node) if escaped else node) or _NOTHING
        if (node, escaped) not in self._terminals:
            if not isinstance(node, Characters):
                parts = [self._terminal(part, escaped=escaped) for part in self._parts(node)]
                body = _combined(node, parts)
            elif escaped:
                body = " | ".join([_plain(node), *self._escapes_of(node)])
            else:
                body = _any(node)
            self._terminals[node, escaped] = self._builder.terminal(body)
        return self._terminals[node, escaped]

    def _rule(self, node: Node) -> str:
        if node not in self._rules:
            self._rules[node] = name = self._builder.declare()
            write = self._lexemes if isinstance(node, Lexeme) else self._rule
            self._builder.define(name, _combined(node, list(map(write, self._parts(node)))))
        return self._rules[node]

    def _lexemes(self, node: Node) -> str:
        """A terminal stays one lexeme, except for any end of it that may go on with an escape."""
        if not self._has_escape(node, at_end=True):
            return self._terminal(node)
        if node not in self._splits:
            parts = self._parts(node)
            if isinstance(node, Series):
                parts = [Series(parts[:-1]), parts[-1]]
            written = list(map(self._lexemes, parts))
            match node:
                case Repeat(Characters() as part, 0 | 1, None):
                    run = self._builder.terminal(f"{_plain(part)}+")
                    written = [f"({' | '.join([run, *self._escapes_of(part)])})"]
            self._splits[node] = self._builder.rule(_combined(node, written))
        return self._splits[node]

    def _has_escape(self, node: Node, *, at_end: bool) -> bool:
        """`at_end` counts only those in a repetition with which the node can end."""
        if isinstance(node, str | Characters):
            has = _escape(node) != node if isinstance(node, str) else self._escapes_of(node)
            return bool(has) and not at_end
        if (key := (node, at_end)) not in self._have_escapes:
            parts = self._parts(node)[-1 if at_end and isinstance(node, Series) else 0 :]
            at_end &= not isinstance(node, Repeat)
            self._have_escapes[key] = any(self._has_escape(each, at_end=at_end) for each in parts)
        return self._have_escapes[key]

    def _escapes_of(self, node: Characters) -> list[str]:
        """llguidance is asked, since it alone knows what its classes hold."""
        if node not in self._escapes:
            members = self._builder.trials.matching(f"start: {_any(node)}", _HAVE_ESCAPES)
            self._escapes[node] = [literal(_escape(each)) for each in members]
        return self._escapes[node]


def _combined(node: Node, parts: list[str]) -> str:
    if isinstance(node, Repeat):
        return f"{parts[0]}{{{node.least},{'' if node.most is None else node.most}}}"
    return (" | " if isinstance(node, Choice) else " ").join(parts) or _NOTHING


def _any(node: Characters) -> str:
    return f"/[{node.pattern}]/{node.flags}"


def _plain(node: Characters) -> str:
    return f"/[[{node.pattern}]&&{_PLAIN}]/{node.flags}"


def _escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]

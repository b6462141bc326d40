"""Arguments that each stand between tags, with strings written bare."""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gateway.chat.cursor import Cursor, Reading, Sink
from gateway.chat.json_text import read_json
from gateway.chat.syntax.frames import find_frame
from gateway.chat.syntax.graph import Node, link
from gateway.chat.syntax.lark import LarkWriter, characters, one_of
from gateway.chat.syntax.notation import PYTHON, NotationRules, constants
from gateway.chat.syntax.pieces import (
    ANY_KEY,
    KEY,
    SPACE,
    TYPE,
    Arguments,
    Pattern,
    Stop,
    fixed_text,
    spell,
)
from gateway.chat.syntax.signature import Branch, Signature, beyond, members, type_of
from gateway.chat.syntax.transcoding import CONSTANTS, Transcoder, in_string
from gateway.chat.syntax.values import ValueRules, raw_text
from gateway.constraints import budget
from gateway.constraints.builder import ANY_TEXT, literal
from gateway.constraints.references import Schema

_ANY_KEY = f"/{ANY_KEY.characters}{{1,{ANY_KEY.most}}}/"


@dataclass(frozen=True, eq=False)
class Tagged(Arguments):
    # It holds KEY, and TYPE if `types` is given.
    opener: Pattern
    # "{key}" in it stands for the argument's name.
    closer: str
    # What may stand before and after a value without being part of it.
    wrapper: tuple[str, str] = ("", "")
    # The word for each of JSON's types, in a family that says which a value has.
    types: dict[str, str] = field(default_factory=dict)
    # Whether lists and objects may be written as in Python.
    python: bool = False
    key_escapes: tuple[tuple[str, str], ...] = ()

    @cached_property
    def marks(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*fixed_text(self.opener), self.closer)

    def spell(self, arguments: dict[str, Any]) -> str:
        return "".join(
            spell(self.opener, {KEY: self._escape(key), TYPE: self.types.get(type_of(value), "")})
            + self.spell_value(value)
            + self._closer(key)
            for key, value in arguments.items()
        )

    def spell_value(self, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        is_wrapped = isinstance(value, str) or self.wrapper[0].isspace()
        return text.join(self.wrapper) if is_wrapped else text

    def is_text(self, branch: Branch, tool: Signature) -> bool:
        """Whether such a value is free text, which runs up to its closer."""
        return branch["type"] == "string" and "enum" not in branch

    def decode(self, text: str, schema: Schema, tool: Signature) -> Any:
        """A value that is a string unless it reads as another type that the schema allows."""
        kinds = {branch["type"] for branch in tool.branches(schema)} - {"string"}
        kinds |= {"integer"} if "number" in kinds else set()
        for as_json in (str, _python_as_json):
            with suppress(ValueError):
                if type_of(value := read_json(as_json(text).encode())) in kinds:
                    return value
        return text

    def rule(self, tool: Signature, writer: LarkWriter) -> str:
        return writer.once((self, tool.name), lambda: self._members_rule(tool, writer))

    def read(self, cursor: Cursor, tool: Signature, sink: Sink) -> Reading[bool]:
        listed, other = members(tool.root)
        keys = {self._escape(key): key for key in listed}
        words, separator = {KEY: sorted(keys), TYPE: sorted(self.types.values())}, ""
        sink("{")
        while frame := (outcome := (yield from find_frame(cursor, self._graph, words))).frame:
            cursor.read(frame.length)
            key, label = keys.get(frame.slots[KEY], frame.slots[KEY]), frame.slots.get(TYPE)
            sink(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            schema, separator = listed.get(key, other) or True, ", "
            if not (yield from self._read_value(cursor, key, label, schema, tool, sink)):
                return False
        sink("}" if outcome.unfinished is None else "")
        return outcome.unfinished is None

    @cached_property
    def _graph(self) -> Node:
        return link((self.opener, Stop.PAUSE))

    def _escape(self, key: str) -> str:
        for character, escape in self.key_escapes:
            key = key.replace(character, escape)
        return key

    def _closer(self, key: str) -> str:
        return self.closer.replace("{key}", key)

    def _must_be_json(self, schema: Schema, tool: Signature) -> bool:
        """Bare text cannot be held to a pattern, nor told from another type that has limits."""
        if tool.text:
            return tool.text.is_recursive
        branches = tool.branches(schema)
        is_mixed = any(self.is_text(each, tool) for each in branches) and not self.types
        is_mixed &= any(len(each) > 1 for each in branches if each["type"] != "string")
        strings = [each for each in branches if each["type"] == "string"]
        return tool.strict and (is_mixed or bool(beyond(strings)))

    def _members_rule(self, tool: Signature, writer: LarkWriter) -> str:
        tool.leave_unenforced(beyond([tool.root]), writer.builder)
        (listed, other), required = members(tool.root), tool.root.get("required", [])
        keys = {key: literal(self._escape(key)) for key in listed}
        rules = {
            key: self._member(keys[key], [literal(self._closer(key))], schema, tool, writer)
            for key, schema in budget.each(listed.items())
            if tool.branches(schema)
        }
        unlisted = ""
        if tool.branches(other):
            key = _ANY_KEY + (f" & ~{one_of(keys.values())}" if listed else "")
            closer = list(map(literal, self.closer.split("{key}")))
            unlisted = self._member(writer.lexeme(key), closer, other, tool, writer)
        return writer.builder.any_order(
            [rule for key, rule in rules.items() if key in required],
            [rule for key, rule in rules.items() if key not in required],
            other=unlisted,
        )

    def _member(
        self, key: str, ending: list[str], schema: Schema, tool: Signature, writer: LarkWriter
    ) -> str:
        closer, branches = f" {_ANY_KEY} ".join(ending), tool.branches(schema)

        def labelled(is_string: bool, value: str | None) -> str | None:
            labels = (word for kind, word in self.types.items() if (kind == "string") == is_string)
            slots = {KEY: key, TYPE: one_of(map(characters, labels)) or ""}
            return value and f"{writer.expression(self.opener, slots)} {value}"

        def structured(rule: str | None) -> str | None:
            space = writer.expression(SPACE)
            return rule and f"{space} {rule} {space} {writer.lexeme(closer)}"

        if self._must_be_json(schema, tool):
            value = tool.text.quoted if tool.text else writer.json(tool, schema)
            return labelled(False, structured(value)) or ""
        texts = [each for each in branches if self.is_text(each, tool)]
        words = [w for each in branches if each["type"] == "string" for w in each.get("enum", [])]
        fixed = [w for each in branches if each["type"] in _FIXED for w in constants(each)]
        rest = [each for each in branches if each["type"] not in ("string", *_FIXED)]
        strings = [
            *(self._text_rule(each, closer, tool, writer) for each in texts),
            self._words_rule(words, closer, writer),
        ]
        others = [self._words_rule(fixed, closer, writer)]
        # Free text takes in every other value, which the parser then tells apart.
        if texts and not self.types:
            limits = {keyword for each in rest for keyword in each} - {"type"}
            tool.leave_unenforced(frozenset(limits), writer.builder)
        elif rest:
            others.append(structured(self._structure_rule(rest, schema, tool, writer)))
        tool.leave_unenforced(beyond(texts), writer.builder)
        return one_of([labelled(True, one_of(strings)), labelled(False, one_of(others))]) or ""

    def _structure_rule(
        self, branches: list[Branch], schema: Schema, tool: Signature, writer: LarkWriter
    ) -> str | None:
        rules = NotationRules(PYTHON, tool, writer) if self.python else ValueRules(tool, writer)
        if not (tool.strict or rules.must_be_json(branches)):
            return one_of(map(rules.branch, branches))
        if len(branches) < len(tool.branches(schema)):
            schema = {"allOf": [schema, {"type": sorted({each["type"] for each in branches})}]}
        return writer.json(tool, schema)

    def _text_rule(self, branch: Branch, closer: str, tool: Signature, writer: LarkWriter) -> str:
        before, after = map(literal, self.wrapper)
        bare = raw_text(branch, closer, tool)
        if not before:
            return writer.lazy(bare)
        wrapped = f"{before} {raw_text(branch, f'{after} {closer}', tool)}"
        return writer.lazy(f"{wrapped} | ({bare}) & ~({before} {ANY_TEXT})")

    def _words_rule(self, words: list[str], closer: str, writer: LarkWriter) -> str | None:
        spellings = [*words, *(word.join(self.wrapper) for word in words)]
        return writer.lazy(f"{one_of(map(literal, spellings))} {closer}") if words else None

    def _read_value(
        self,
        cursor: Cursor,
        key: str,
        label: str | None,
        schema: Schema,
        tool: Signature,
        sink: Sink,
    ) -> Reading[bool]:
        branches, closer = tool.branches(schema), self._closer(key)
        kinds = {each["type"] for each in branches}
        if label is None:
            is_bare = any(each["type"] == "string" or self.is_text(each, tool) for each in branches)
            is_bare &= not self._must_be_json(schema, tool)
        else:
            is_bare, kinds = label == self.types["string"], {"string"}
        is_wrapped = yield from cursor.take(self.wrapper[0])
        if not is_wrapped and cursor.ends_within(self.wrapper[0]):
            return False
        if not is_bare:
            is_whole = yield from Transcoder(cursor, sink).value()
            return is_whole and (yield from cursor.until(closer, lambda _: None))
        closer = self.wrapper[1] + closer if is_wrapped else closer
        if kinds - {"string", "null"}:
            parts: list[str] = []
            if is_whole := (yield from cursor.until(closer, parts.append)):
                sink(json.dumps(self.decode("".join(parts), schema, tool), ensure_ascii=False))
            return is_whole
        if "null" in kinds and (yield from cursor.take(f"null{closer}", f"None{closer}")):
            sink("null")
            return True
        sink('"')
        is_whole = yield from cursor.until(closer, in_string(sink))
        sink('"' if is_whole else "")
        return is_whole


_FIXED = ("boolean", "null")


def _python_as_json(text: str) -> str:
    """Raises ValueError."""
    if not text.startswith(("{", "[")):
        return CONSTANTS.get(text, text)
    try:
        return json.dumps(ast.literal_eval(text))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError from error

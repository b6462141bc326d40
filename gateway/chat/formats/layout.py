"""Puts a family's sections in the order that one reply may have them.

The pattern that comes out is all that the grammar and the parser know of a format.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from gateway.chat.formats.base import ToolFormat
from gateway.chat.syntax.graph import Node, link
from gateway.chat.syntax.pieces import (
    MAY_END,
    SPACE,
    Either,
    Pattern,
    Repeat,
    Run,
    Stop,
    Tolerated,
    maybe,
)
from gateway.chat.thinking import State, Thinking

_NEVER = Either()
# Between a thought and an answer that is held to a grammar, and so cannot begin with them.
_LINE_BREAKS = Run(r"\n", 0, 2)


@dataclass(frozen=True)
class Layout:
    form: ToolFormat
    thinking: Thinking
    state: State
    # Whether the prompt has opened the section of text.
    in_text: bool
    may_call: bool
    must_call: bool
    parallel: bool
    has_answer: bool

    def pattern(self) -> Pattern:
        form = self.form
        if self.in_text:
            return self._body(())
        start = maybe(form.separator) if form.separator else ()
        if self.state == "open":
            return self._rest_of_thought(), self._body(form.text_opener, after_thought=True)
        body = self._body(form.text_opener)
        if self.state != "may" and (self.has_answer or self.must_call):
            return start, body
        thought = (self._thought(), self._body(form.text_opener, after_thought=True))
        return start, Either(thought, body)

    def calls(self, first: "Pattern | None" = None) -> Pattern:
        form = self.form
        more = Repeat(form.between, form.call) if self.parallel and form.between is not None else ()
        usual = (form.bare_call or ()) if form.opener is None else (form.opener, form.call)
        return SPACE, first or usual, more, form.closer

    def _thought(self) -> Pattern:
        return SPACE, self.thinking.opener, self._rest_of_thought()

    def _rest_of_thought(self) -> Pattern:
        return Stop.THOUGHT, self.thought_exits()

    def thought_exits(self) -> Pattern:
        form = self.form
        exits: list[Pattern] = [(self.thinking.closer, Stop.PAUSE, form.separator)]
        if form.interrupter and self.may_call:
            exits.append((form.interrupter, self.calls(), self._after_calls()))
        if form.text_closer and not form.separator:
            exits.append((form.text_opener, replace(self, in_text=True).pattern()))
        return Either(*exits)

    def _body(self, text_opener: Pattern, *, after_thought: bool = False) -> Pattern:
        form = self.form
        calls = (self.calls(), self._after_calls()) if self.may_call else _NEVER
        options: list[Pattern] = []
        if self.may_call and form.bare_call is not None and not self.in_text:
            options.append((self.calls(form.bare_call), self._after_calls()))
        if not (self.in_text and form.text_closer):
            options.append(calls)
        if not (self.has_answer or self.must_call):
            more = Repeat(self._sections(may_call=False))
            options.append((self._text(text_opener), more, calls))
            options += [] if self.in_text or not form.separator else [(more, calls)]
            return Either(*options)
        # A thought that is closed for the model leads into the text, which it may leave empty.
        if form.text_closer and self.may_call:
            options.append((text_opener, form.text_closer, form.separator, calls))
        if not self.must_call:
            gap = _LINE_BREAKS if after_thought and not form.text_closer else ()
            options.append((text_opener, gap, Stop.ANSWER, MAY_END, form.text_closer, self._end()))
        return Either(*options)

    def _text(self, opener: Pattern) -> Pattern:
        form = self.form
        return opener, Stop.TEXT, MAY_END, form.text_closer, Either(self._end(), form.separator)

    def _sections(self, *, may_call: bool) -> Pattern:
        """Any one section of a reply that is not held to an answer or to calls."""
        form, sections = self.form, [self._text(self.form.text_opener)]
        if may_call:
            sections.append((self.calls(), Either(self._end(SPACE), form.separator)))
        if form.separator:
            sections.append((SPACE, self.thinking.opener, self._rest_of_thought()))
        if form.other_section is not None:
            sections.append(Tolerated(form.other_section, Either(self._end(), form.separator)))
        return Either(*sections)

    def _after_calls(self) -> Pattern:
        form, end = self.form, self._end(SPACE)
        if not self.parallel:
            return end
        if form.text_follows and not (self.has_answer or self.must_call):
            return Either(end, (form.separator, Repeat(self._sections(may_call=True)), _NEVER))
        return (Repeat(form.separator, self.calls()), end) if form.separator else end

    def _end(self, space: Pattern = ()) -> Pattern:
        return space, maybe(self.form.ending), Stop.END


@lru_cache(maxsize=256)
def graph_of(layout: Layout) -> Node:
    return link(layout.pattern())

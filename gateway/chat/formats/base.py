"""What a family of models declares of its replies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gateway.chat.syntax.pieces import NAME, TAG, Pattern, fixed_text, spell
from gateway.chat.thinking import Thinking


@dataclass(frozen=True, kw_only=True, eq=False)
class ToolFormat:
    """A reply is made of sections: thoughts, text and calls. `layout.py` puts them in order."""

    name: str

    # A section of calls: opener, call, then (between, call) for each further one, then closer.
    # Text ends at the first string of these, or at a whole head if a `Call` comes first.
    # With no opener at all, None, there is only `bare_call`.
    opener: "Pattern | None" = ()
    call: Pattern
    # None if a section has only one call.
    between: "Pattern | None" = "\n"
    closer: Pattern = ()
    # Another form of the opener and first call. Beside an opener, it counts only before any text.
    bare_call: "Pattern | None" = None
    # A string that ends a thought whose closer the model left out, and is followed by calls.
    interrupter: str = ""
    # Whether text may follow calls.
    text_follows: bool = True

    # None to find it in the template.
    thinking: Thinking | None = None
    text_opener: Pattern = ()
    text_closer: Pattern = ()
    # In a family with channels, what stands between two sections. They may come in any order.
    separator: Pattern = ()
    # Sections that a model writes by mistake when it has no grammar.
    other_section: "Pattern | None" = None
    # What may follow the last section.
    ending: Pattern = ()

    # Where a sample call does not tell, a template is this family's if it has all of these.
    signs: tuple[str, ...] = ()
    # A call's id as the template takes it.
    history_id: Callable[[str], str] = str

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """The tags that frame calls."""
        framing = (
            self.opener or (),
            self.call,
            self.between or (),
            self.closer,
            self.bare_call or (),
        )
        return tuple(dict.fromkeys(TAG.findall(" ".join(fixed_text(framing)))))

    @cached_property
    def fixed_text(self) -> str:
        """All the strings of the format, in which to look for control tokens."""
        patterns = (
            *(self.opener or (), self.call, self.between or (), self.closer, self.bare_call or ()),
            *(self.text_opener, self.text_closer, self.separator, self.ending),
        )
        return "\n".join(fixed_text(patterns))

    def spell(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        """A section of calls, as the family writes it."""
        spelled = [spell(self.call, {NAME: name}, arguments) for name, arguments in calls]
        opener = spell(self.opener or ())
        if self.bare_call is not None and calls:
            opener, spelled[0] = "", spell(self.bare_call, {NAME: calls[0][0]}, calls[0][1])
        return opener + spell(self.between or ()).join(spelled) + spell(self.closer)

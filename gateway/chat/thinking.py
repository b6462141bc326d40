"""How a model sets its reasoning apart, and whether a prompt leaves it reasoning."""

from dataclasses import dataclass
from typing import Literal

# "may": the model decides. "unasked": its template knows nothing of thinking.
State = Literal["open", "may", "closed", "unasked"]


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    # What stands between the closer and the answer.
    gap: str

    def state(self, template: str, prompt: str) -> State:
        ending = prompt[-200:].rstrip()
        if ending.endswith(self.opener):
            return "open"
        if ending.endswith(self.closer):
            return "closed"
        return "may" if self.opener in template or self.closer in template else "unasked"


THINK_TAGS = Thinking("<think>", "</think>", "\n\n")
_STYLES = (THINK_TAGS, Thinking("[THINK]", "[/THINK]", ""))


def thinking_of(template: str) -> Thinking:
    return next((style for style in _STYLES if style.closer in template), THINK_TAGS)

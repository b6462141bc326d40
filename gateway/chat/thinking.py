"""How a model sets its reasoning apart."""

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

    def __str__(self) -> str:
        return f"{self.opener}...{self.closer}"


THINK_TAGS = Thinking("<think>", "</think>", "\n\n")

"""The words of a decision's prompt. The questions come before the text, so they stay cached.

The reply is a JSON object, begun anew for each question. JSON's values are whole when they end,
so none is the start of another.
"""

import json
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from gateway.inference.decisions.questions import Option, Question

# A question with no name is repeated in its cue, unless it is longer than this.
_LONGEST_REPEATED = 200


class Worded(NamedTuple):
    question: Question
    # Its entry in the list of questions.
    entry: str
    # What the reply starts with, and each way that it may go on.
    cue: str
    answers: list[str]


@dataclass(frozen=True)
class Layout:
    """`benchmarks/banking.py` compares these defaults with others."""

    heading: str = "Answer these questions about the user's text. Reply with a JSON object."
    before_text: str = ""
    after_text: str = ""
    between_options: str = ", "
    spaces_values: bool = False

    def word(self, questions: list[Question]) -> list[Worded]:
        keys = [_key(question, number) for number, question in enumerate(questions, 1)]
        return [self._word(*pair) for pair in zip(questions, _distinct(keys), strict=True)]

    def system(self, guidance: list[str], worded: list[Worded]) -> str:
        listing = "\n".join([self.heading, *(each.entry for each in worded)])
        return "\n\n".join([*guidance, listing])

    def user(self, text: str) -> str:
        return self.before_text + text + self.after_text

    def _word(self, question: Question, key: str) -> Worded:
        values = self._spell(question.options)
        listed = self.between_options.join(
            f"{value} ({option.description})" if option.description else value
            for value, option in zip(values, question.options, strict=True)
        )
        text = "" if question.text in ("", key) else f" {question.text}"
        entry = f"{_quote(key)}:{text} One of:{self.between_options.lstrip(',')}{listed}"
        return Worded(question, entry, f"{{{_quote(key)}:", [f" {value}" for value in values])

    def _spell(self, options: list[Option]) -> list[str]:
        """Numbers are quoted, since 1 is the start of 12."""
        words = [option.value for option in options if isinstance(option.value, str)]
        spaced = [_spaced(word) for word in words]
        names = iter(spaced if self.spaces_values and len(set(spaced)) == len(words) else words)
        taken = {*words, *spaced}
        spellings = []
        for value, _ in options:
            if isinstance(value, str):
                spellings.append(_quote(next(names)))
            elif value is None or isinstance(value, bool):
                spellings.append(json.dumps(value))
            else:
                spellings.append(
                    _quote(f"the number {value}" if str(value) in taken else str(value))
                )
        return spellings


def _key(question: Question, number: int) -> str:
    """It is read for each text, and words cost fewer tokens than snake_case does."""
    if question.name:
        return _spaced(question.name)
    is_short = 0 < len(question.text) <= _LONGEST_REPEATED
    return question.text if is_short else f"question {number}"


def _distinct(keys: list[str]) -> list[str]:
    while len(counts := Counter(keys)) < len(keys):
        keys = [f"{key} {at}" if counts[key] > 1 else key for at, key in enumerate(keys, 1)]
    return keys


def _spaced(name: str) -> str:
    return name.replace("_", " ")


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

"""One form for a question, whether it came in `questions` or as a field of `schema`."""

import json
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gateway.errors import GatewayError
from schemas import decisions
from schemas.decision_input import text_of


class Option(NamedTuple):
    value: Any
    description: str = ""


TRUE_OR_FALSE = [Option(True), Option(False)]


@dataclass(frozen=True)
class Question:
    kind: Literal["predicate", "choice", "score"]
    name: str | None
    text: str
    options: list[Option]
    # Where it stands in the request.
    param: str


def read_questions(given: list[decisions.Question]) -> list[Question]:
    return [_read(each, f"questions[{index}]") for index, each in enumerate(given)]


def _read(given: decisions.Question, param: str) -> Question:
    options = {
        "predicate": TRUE_OR_FALSE,
        "choice": [Option(each.value, each.description) for each in given.choices],
        "score": [Option(each.label, each.description) for each in given.levels],
    }[given.type]
    seen = set()
    for option in options:
        if (spelled := json.dumps(option.value, ensure_ascii=False)) in seen:
            raise GatewayError(f"`{param}` has the answer {spelled[:100]} twice.", param=param)
        seen.add(spelled)
    return Question(given.type, given.name, text_of(given.instructions), options, param)

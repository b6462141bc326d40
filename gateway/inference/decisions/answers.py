"""From the logprobs of a question's allowed answers to its answer."""

import json
import math
from typing import Any

from gateway.inference.decisions.questions import Question
from gateway.inference.decisions.tree import Total
from schemas.decisions import (
    Answer,
    ChoiceAnswer,
    ChoiceProbability,
    LevelProbability,
    PredicateAnswer,
    ScoreAnswer,
)


def answer(question: Question, totals: list[Total], temperature: float) -> tuple[Answer, Any]:
    """With it comes the likeliest value, in its own type."""
    logprobs = [each.logprob for each in totals]
    probabilities = _normalised(logprobs, temperature)
    values = [option.value for option in question.options]
    best = logprobs.index(max(logprobs))
    pairs = list(zip(values, probabilities, strict=True))
    # Rounding can take a sum of nearly 1 past it.
    allowed = min(1.0, math.fsum(map(math.exp, logprobs)))
    shared: dict[str, Any] = {"name": question.name, "allowed_probability": allowed}
    if question.kind == "predicate":
        return PredicateAnswer(probability=probabilities[0], **shared), values[best]
    shared["confidence"] = probabilities[best]
    if question.kind == "choice":
        listed = [_listed(*pair, each) for pair, each in zip(pairs, totals, strict=True)]
        return ChoiceAnswer(choice=listed[best].value, probabilities=listed, **shared), values[best]
    levels = [
        LevelProbability(label=label, value=level, probability=probability)
        for level, (label, probability) in enumerate(pairs)
    ]
    score = math.fsum(each.value * each.probability for each in levels)
    return ScoreAnswer(score=score, probabilities=levels, **shared), values[best]


def _normalised(logprobs: list[float], temperature: float) -> list[float]:
    best = max(logprobs)
    weights = [
        math.exp((each - best) / temperature) if temperature else float(each == best)
        for each in logprobs
    ]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def _listed(value: Any, probability: float, total: Total) -> ChoiceProbability:
    """The SDK's answers hold no numbers and no null."""
    is_json = not isinstance(value, str | bool)
    return ChoiceProbability(
        value=json.dumps(value) if is_json else value,
        is_json=is_json or None,
        probability=probability,
        is_estimate=total.is_estimate or None,
    )
